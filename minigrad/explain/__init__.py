"""Tools for seeing inside a network: its layers, its tape, its NaNs, and why it does not learn.

The *tape* is the record of the ops that computed a tensor. Its *results* are the tensors that an op made, and its
*leaves* are the rest, such as parameters and inputs. A *path*, such as `blocks.0.weight`, says where a layer or a
tensor is kept in its model.

The files, in reading order:

- `probing.py` holds helpers for observing a running model without changing it, and `tapes.py` reads a finished tape.
- `summary_table.py` is `mg.summary`, a table of a model's layers.
- `layer_errors.py` adds the layer's name to an error that is raised inside a model.
- `diagnosis.py` is `mg.diagnose`. It gathers measurements with `evidence.py`, and runs the checks in `symptoms.py`.
- `monitor.py` is `Monitor`, which records training curves, and `plots.py` draws them.
- `drawing.py` is `mg.draw`. It groups ops into boxes with `folding.py`, and describes the picture with `diagrams.py`.
  Where Graphviz is missing, `layered_layout.py` and `svg_writer.py` render the picture.
- `anomalies.py` is `mg.detect_anomaly`, which finds the op that made a NaN or an infinity.
"""

from minigrad.explain.anomalies import detect_anomaly
from minigrad.explain.diagnosis import Diagnosis, diagnose
from minigrad.explain.drawing import Drawing, draw
from minigrad.explain.monitor import Monitor
from minigrad.explain.summary_table import Summary, summary
from minigrad.explain.symptoms import Finding

__all__ = ["Diagnosis", "Drawing", "Finding", "Monitor", "Summary", "detect_anomaly", "diagnose", "draw", "summary"]
