"""Running the user's code on our threads and tasks, with its torch state."""
