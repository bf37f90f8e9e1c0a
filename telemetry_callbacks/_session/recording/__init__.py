"""From one rank's clock readings to its journal records."""
