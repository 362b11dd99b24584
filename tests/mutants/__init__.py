"""`make mutants`: takes each guard out of a copy of the source, and expects a test to fail."""
