"""What both the reference's and the candidate's processes run."""
