"""The process that runs the reference, checks the candidate's outputs and gives the verdict."""
