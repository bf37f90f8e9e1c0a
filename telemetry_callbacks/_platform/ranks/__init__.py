"""How ranks find each other, and what rank zero makes of their figures."""
