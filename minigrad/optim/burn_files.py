"""Burn's optimizer configs, in the names of minigrad's fields."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from minigrad.optim.config_files import refuse_unknown_keys, unquoted
from minigrad.optim.validation import ConfigError, brief

_BETAS = {"beta_1": "beta1", "beta_2": "beta2", "beta_3": "beta3"}
# Options that minigrad's rule lacks, with the value at which they change nothing.
_ONLY_IF_OFF: dict[str, dict[str, Any]] = {
    "AdamWConfig": {"cautious_weight_decay": False},
    "AdanConfig": {"no_prox": False},
    "MuonConfig": {"dampening": 0},
}
_MUON_SCALES = {"Original": "original", "MatchRmsAdamW": "match_rms_adamw"}


def from_burn(rule: type, fields: Collection[str], data: dict[str, Any]) -> dict[str, Any]:
    """`data` with what Burn spells or nests in its own way put into the `fields` of `rule`. All else stays."""
    family = {base.__name__ for base in rule.__mro__}
    pairs: list[tuple[str, Any]] = []
    names = _BETAS | ({"gradient_clipping": "grad_clipping"} if "SGDConfig" in family else {})
    for key, value in data.items():
        if key == "momentum" and isinstance(value, dict) and family & {"SGDConfig", "MuonConfig"}:
            refuse_unknown_keys("momentum", value, ["momentum", "dampening", "nesterov"])
            pairs += value.items()
        elif key == "momentum" and value is None and "SGDConfig" in family:
            pairs.append((key, 0.0))
        elif key == "adjust_lr_fn" and isinstance(value, str) and "MuonConfig" in family:
            pairs.append((key, _MUON_SCALES.get(value, value)))
        else:
            pairs.append((names[key] if key not in fields and names.get(key) in fields else key, value))

    lacking = {key: off for name in family for key, off in _ONLY_IF_OFF.get(name, {}).items() if key not in fields}
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{brief(key)} is given twice, once in Burn's way.", "Keep one.")
        if key in lacking and unquoted(value) != lacking[key]:
            raise ConfigError(
                f"{key} is {brief(value)}, and minigrad's {rule.__name__} has no such option.",
                "Remove it to train without it, or write the rule yourself.",
            )
        found[key] = value
    return {key: value for key, value in found.items() if key not in lacking}
