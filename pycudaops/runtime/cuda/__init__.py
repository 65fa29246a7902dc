"""The driver: its calls, PyCUDA's start-up, contexts and cards."""
