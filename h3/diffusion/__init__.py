"""The mathematics: the frame grid, the packed sequence, the schedules, the solvers and the loop."""
