"""From a schedule and addresses to launches. Only `launcher` needs a GPU."""
