"""How ranks find each other, exchange messages, meet at barriers and agree on a stop."""
