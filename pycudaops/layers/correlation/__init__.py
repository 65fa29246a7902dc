"""Cost volumes: at fixed shifts, and around moving points."""
