"""The kinds of task, a file for each: where a shot goes, what it starts from, and its passes."""
