"""Job execution: leasing, analysis and recording of the outcome."""
