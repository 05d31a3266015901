"""Scoring a model on held-out rows, and judging whether training has made it better.

`scoring.py` runs an evaluation. It turns rows into `questions`, has the `scorers` score each model's answers as the
kind of task in `tasks` requires, and compares them with `intervals` and `baselines`. `verdicts` and `advice` put the
result into words, and `scores.py` has the Evaluation that the user gets. `thresholds` tells from the confidences
of labels which answers can be trusted.
"""
