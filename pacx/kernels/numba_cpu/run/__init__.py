"""Host code that runs a plan: its memory and its threads."""
