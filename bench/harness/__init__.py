"""What all topics share: timing, processes, saved results and tables."""
