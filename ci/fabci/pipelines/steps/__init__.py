"""What a pipeline does besides its jobs: judge the change, pass results on, and tidy up."""
