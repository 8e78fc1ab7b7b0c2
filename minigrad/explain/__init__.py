"""Seeing inside a network: its layers, its tape, its NaNs, and why it does not learn."""

from minigrad.explain.anomalies import detect_anomaly
from minigrad.explain.diagnosis import Diagnosis, diagnose
from minigrad.explain.drawing import Drawing, draw
from minigrad.explain.monitor import Monitor
from minigrad.explain.summary_table import Summary, summary
from minigrad.explain.symptoms import Finding

__all__ = ["Diagnosis", "Drawing", "Finding", "Monitor", "Summary", "detect_anomaly", "diagnose", "draw", "summary"]
