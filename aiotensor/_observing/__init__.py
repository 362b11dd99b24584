"""Tools that show what a program does: a timeline, counter exporters and a blocking detector."""
