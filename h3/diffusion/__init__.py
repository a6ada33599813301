"""The mathematics of sampling: the frame grid, the packed sequence, schedules, solvers and the loop."""
