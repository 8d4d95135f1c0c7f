"""Optuna's part: the next values to try, and how much each parameter mattered."""

import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress

import optuna

from cm2ray.pipeline.search.journal import Journal, Trial
from cm2ray.pipeline.search.space import Space, Values

_MIN_RANDOM_TRIALS = 3
_MIN_TRIALS_FOR_IMPORTANCE = 3


def _build_study(space: Space, trials: Iterable[Trial], seed: int) -> optuna.Study:
    """It is rebuilt from the journal each time, so that a rerun draws what this run would have."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    random_trial_count = max(space.settings.search.trials // 3, _MIN_RANDOM_TRIALS)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trial_count)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        if not trial.history or trial.state not in ("finished", "stopped"):
            continue
        # The recipe's own values may lie outside the ranges.
        with suppress(ValueError):
            optuna_trial = optuna.trial.create_trial(
                params=space.encode_values(trial.values),
                distributions=space.distributions,
                value=trial.score,
            )
            study.add_trial(optuna_trial)
    return study


def propose_values(space: Space, journal: Journal, attempt: int) -> Values:
    """A later ``attempt`` draws at random, since the sampler's model led to a repeated trial."""
    seed_inputs = (space.settings.seed, space.sensor, len(journal.trials), attempt)
    seed = zlib.crc32(repr(seed_inputs).encode())
    study = _build_study(space, [] if attempt else journal.trials, seed)
    return space.decode_values(study.ask(space.distributions).params)


def estimate_importance(space: Space, journal: Journal) -> dict[str, float]:
    """Fractions that add up to 1, or nothing if the trials are too few or all alike."""
    study = _build_study(space, journal.trials, 0)
    if len({trial.value for trial in study.trials}) < _MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.4)
        fractions = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(fraction) for name, fraction in fractions.items()}
