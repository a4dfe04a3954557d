"""Running a sweep. `stages.conduct` lists its stages in order."""
