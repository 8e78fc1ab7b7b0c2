"""Translating the optimizer configs that Burn writes into the fields of minigrad's configs.

Burn is a deep-learning framework for Rust, which also saves configs as JSON. It spells some keys differently, and
nests others. `OptimizerConfig` passes every file through `from_burn`, which for SGD turns

    {"momentum": {"momentum": 0.9, "nesterov": true}, "gradient_clipping": null}

into

    {"momentum": 0.9, "nesterov": true, "grad_clipping": null}
"""

from __future__ import annotations

from collections.abc import Collection

from minigrad.optim.config_files import JsonObject, refuse_unknown_keys, unquoted
from minigrad.optim.validation import ConfigError, brief

# Burn's spelling of some keys, with minigrad's.
_BETAS = {"beta_1": "beta1", "beta_2": "beta2", "beta_3": "beta3"}
# Burn's options that minigrad lacks, each with the value that switches it off. A file with any other value is refused.
_ONLY_IF_OFF: dict[str, dict[str, object]] = {
    "AdamWConfig": {"cautious_weight_decay": False},
    "AdanConfig": {"no_prox": False},
    "MuonConfig": {"dampening": 0},
}
# Burn's values for Muon's `adjust_lr_fn`, with minigrad's.
_MUON_SCALES = {"Original": "original", "MatchRmsAdamW": "match_rms_adamw"}


def from_burn(config_class: type, fields: Collection[str], data: JsonObject) -> JsonObject:
    """Return a copy of `data` with Burn's keys translated to the `fields` of `config_class`. Other keys are kept."""
    # A user's subclass of a built-in config reads Burn's files as its base does.
    class_names = {base.__name__ for base in config_class.__mro__}
    pairs: list[tuple[str, object]] = []
    renamed = dict(_BETAS)
    if "SGDConfig" in class_names:
        renamed["gradient_clipping"] = "grad_clipping"
    for key, value in data.items():
        if key == "momentum" and isinstance(value, dict) and class_names & {"SGDConfig", "MuonConfig"}:
            refuse_unknown_keys("momentum", value, ["momentum", "dampening", "nesterov"])
            pairs += value.items()
        elif key == "momentum" and value is None and "SGDConfig" in class_names:
            pairs.append((key, 0.0))
        elif key == "adjust_lr_fn" and isinstance(value, str) and "MuonConfig" in class_names:
            pairs.append((key, _MUON_SCALES.get(value, value)))
        elif key not in fields and renamed.get(key) in fields:
            pairs.append((renamed[key], value))
        else:
            pairs.append((key, value))

    unsupported = {
        key: off for name in class_names for key, off in _ONLY_IF_OFF.get(name, {}).items() if key not in fields
    }
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{brief(key)} is given twice, once in Burn's way.", "Keep one.")
        # A file that was converted from YAML may have a number or a boolean in quotes.
        if key in unsupported and unquoted(value) != unsupported[key]:
            raise ConfigError(
                f"{key} is {brief(value)}, and minigrad's {config_class.__name__} has no such option.",
                "Remove it to train without it, or write the update rule yourself.",
            )
        found[key] = value
    return {key: value for key, value in found.items() if key not in unsupported}
