"""Training callbacks, with XGBoost's names and methods.

``epoch`` counts from the model's first round, also when training continues from ``xgb_model``.
"""

# Pickled estimators contain their callbacks, so no instance attribute may be renamed. That includes
# the private ones: `_sign`, `_best`, `_best_epoch` and `_unsaid`.

import math
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpuboost.booster import Booster
from gpuboost.metrics.registry import METRICS
from gpuboost.parameters.docstrings import fill_docstring
from gpuboost.parameters.validation import validate_boolean, validate_integer, validate_real_number
from gpuboost.serialization.files import write_file_atomically
from gpuboost.training.loop import EvalHistory

__all__ = [
    "EarlyStopping",
    "EvaluationMonitor",
    "LearningRateScheduler",
    "OptunaPruningCallback",
    "TrainingCallback",
    "TrainingCheckPoint",
]

# A GPU runs a batch of rounds before the callbacks receive their scores. `_limit_batch_rounds`
# returns the maximum length of a batch that starts at `epoch`. Early stopping allows at least this
# many rounds, and the excess ones are discarded.
_MIN_BATCH_ROUNDS = 12


class TrainingCallback:
    """The base class of callbacks. A subclass overrides any of its four methods.

    A callback can change the parameters of later rounds with ``model.set_param``. With an
    eval set on a GPU, a custom callback costs one synchronization per round.

    Examples
    --------
    >>> import gpuboost
    >>> class StopAfterThreeRounds(gpuboost.callback.TrainingCallback):
    ...     def after_iteration(self, model, epoch, evals_log):
    ...         return epoch == 2
    >>> dtrain = gpuboost.DMatrix([[0], [1]], [0, 1])
    >>> booster = gpuboost.train({"device": "numpy"}, dtrain, callbacks=[StopAfterThreeRounds()])
    >>> booster.num_boosted_rounds()
    3
    """

    EvalsLog = EvalHistory

    @fill_docstring
    def before_training(self, model: Booster) -> Booster:
        """Run before the first round.

        Parameters
        ----------
        model : {callback_model}

        Returns
        -------
        Booster
            ``model``.

        Examples
        --------
        >>> class RecordAuthor(gpuboost.callback.TrainingCallback):
        ...     def before_training(self, model):
        ...         model.set_attr(author="Ada")
        ...         return model
        >>> gpuboost.train({"device": "numpy"}, dtrain, callbacks=[RecordAuthor()]).attr("author")
        'Ada'
        """
        return model

    @fill_docstring
    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        """Run before each round.

        Parameters
        ----------
        model : {callback_model}
        epoch : {epoch}
        evals_log : {evals_log}

        Returns
        -------
        bool
            True stops training without running this round.

        Examples
        --------
        >>> class DecayLearningRate(gpuboost.callback.TrainingCallback):
        ...     def before_iteration(self, model, epoch, evals_log):
        ...         model.set_param("learning_rate", 0.3 * 0.9**epoch)
        ...         return False
        >>> booster = gpuboost.train({"device": "numpy"}, dtrain, callbacks=[DecayLearningRate()])
        """
        return False

    @fill_docstring
    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        """Run after each round, when its scores are in ``evals_log``.

        Parameters
        ----------
        model : {callback_model}
        epoch : {epoch}
        evals_log : {evals_log}

        Returns
        -------
        bool
            True stops training. The model keeps this round.

        Examples
        --------
        >>> class StopAtTarget(gpuboost.callback.TrainingCallback):
        ...     def after_iteration(self, model, epoch, evals_log):
        ...         return evals_log["train"]["rmse"][-1] < 0.4
        >>> booster = gpuboost.train(
        ...     {"device": "numpy"}, dtrain, 10, [(dtrain, "train")], callbacks=[StopAtTarget()]
        ... )
        >>> booster.num_boosted_rounds()
        2
        """
        return False

    @fill_docstring
    def after_training(self, model: Booster) -> Booster:
        """Run after the last round, also if a callback stopped training.

        Parameters
        ----------
        model : {callback_model}

        Returns
        -------
        Booster
            The result of training: ``model``, or a replacement such as a slice of it.

        Examples
        --------
        >>> class DropLastRound(gpuboost.callback.TrainingCallback):
        ...     def after_training(self, model):
        ...         return model[:-1]
        >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 5, callbacks=[DropLastRound()])
        >>> booster.num_boosted_rounds()
        4
        """
        return model


def _get_mean_score(score: Any) -> float:
    """A score of ``cv`` is a (mean, standard deviation) tuple, and any other is a number."""
    return score[0] if isinstance(score, tuple) else score


def _resolve_key(scores: dict[str, Any], key: str | None, parameter_name: str) -> str:
    """Return ``key``, or the last key of ``scores`` if it is None."""
    if key is None and scores:
        return list(scores)[-1]
    if key not in scores:
        raise ValueError(
            f"Early stopping has no {parameter_name} {key!r}: the available ones are {list(scores)}"
        )
    return str(key)


@fill_docstring
class EarlyStopping(TrainingCallback):
    """Stop training when a metric stops improving, and truncate the model to its best round.

    The model's ``best_iteration`` and ``best_score`` record that round. Without an eval set,
    a random ``validation_fraction`` of the training rows is held out.

    Parameters
    ----------
    rounds : int
        The number of consecutive rounds without improvement after which training stops.
    metric_name : str, optional
        The metric to monitor. The default is the last one.
    data_name : str, optional
        The eval set to monitor. The default is the last one.
    maximize : {maximize}
    save_best : bool, default=True
        Whether to truncate the model. With False, the result of ``train`` keeps the rounds after
        the best one and predicts with them. The ``GPUBoost`` estimators reject False, and the
        ``XGB`` estimators warn and truncate the model.
    min_delta : float, default=0
        An improvement counts only if it exceeds this absolute amount.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[0], [1]], [0, 1])
    >>> callbacks = [gpuboost.callback.EarlyStopping(rounds=2, min_delta=0.1)]
    >>> evals = [(gpuboost.DMatrix([[0], [1]], [0.2, 0.8]), "valid")]
    >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 100, evals, callbacks=callbacks)
    >>> booster.best_iteration, booster.num_boosted_rounds()
    (2, 3)
    """

    save_best = True  # for pickles that do not have the instance attribute

    def __init__(
        self,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool | None = True,
        min_delta: float = 0.0,
    ) -> None:
        self.rounds = validate_integer("early_stopping_rounds", rounds, 1)
        self.min_delta = validate_real_number("min_delta", min_delta, "[0, inf)")
        self.metric_name = metric_name
        self.data_name = data_name
        self.maximize = maximize
        self.save_best = save_best is None or validate_boolean("save_best", save_best)

    def before_training(self, model: Booster) -> Booster:
        loop = model._get_boosting_loop()
        self._sign = 0  # 1 if the metric is maximized, -1 if minimized, 0 until that is known
        self._best: float | None = None  # the best score
        # An additive base ends with its weakest columns, which predict nothing about later rounds.
        self._last_base_round = loop.states[0].last_base_round
        if loop.first_round:
            # Continued training starts from the initial model's best round, evaluated again.
            saved_epoch = int(model.attr("best_iteration") or loop.first_round)
            epoch = min(saved_epoch, loop.first_round - 1)
            self._update_best_score(model, epoch, loop.evaluate_metrics(epoch + 1))
        return model

    def _update_best_score(
        self, model: Booster, epoch: int, scores: dict[str, dict[str, Any]]
    ) -> None:
        data_name = _resolve_key(scores, self.data_name, "data_name")
        metric_name = _resolve_key(scores[data_name], self.metric_name, "metric_name")
        score = _get_mean_score(scores[data_name][metric_name])
        if math.isnan(score):
            raise ValueError(f"Early stopping cannot use {metric_name} on {data_name}: it is NaN")
        if not self._sign:
            is_maximized = self.maximize
            if is_maximized is None:
                is_maximized = model._get_boosting_loop().is_maximized(data_name, metric_name)
            self._sign = 1 if is_maximized else -1
        if self._best is None or self._sign * (score - self._best) > self.min_delta:
            self._best = score
            self._best_epoch = epoch
            model.set_attr(best_iteration=str(epoch), best_score=repr(score))

    def _limit_batch_rounds(self, epoch: int, n_rounds: int) -> int:
        earliest_stop_epoch = self.rounds + (epoch if self._best is None else self._best_epoch)
        return min(n_rounds, max(earliest_stop_epoch + 1 - epoch, _MIN_BATCH_ROUNDS))

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        self._update_best_score(model, epoch, _get_latest_scores(evals_log))
        return epoch - max(self._best_epoch, self._last_base_round) >= self.rounds

    def after_training(self, model: Booster) -> Booster:
        if self._best is None or not self.save_best:
            return model
        truncated_model = model[: self._best_epoch + 1]
        truncated_model.set_attr(best_iteration=str(self._best_epoch), best_score=repr(self._best))
        return truncated_model


class OptunaPruningCallback(TrainingCallback):
    """Report a metric to an Optuna trial after each round, and stop if the trial is pruned.

    It raises ``optuna.TrialPruned`` from ``fit``, ``train`` or ``cv``. In ``cv`` it reports the
    mean over the folds. It cannot be used on several Dask workers.

    Parameters
    ----------
    trial : optuna.trial.Trial
        The trial of a study with one objective.
    observation_key : str, optional
        The eval set and the metric, such as "validation_0-logloss" in ``fit`` or "test-auc" in
        ``cv``. The default is the last metric on the last eval set.

    Examples
    --------
    >>> import gpuboost
    >>> import optuna  # doctest: +SKIP
    >>> dtrain = gpuboost.DMatrix([[1], [2], [3], [4]] * 5, label=[0, 0, 1, 1] * 5)
    >>> def score_trial(trial):
    ...     params = {"max_depth": trial.suggest_int("max_depth", 2, 8)}
    ...     callback = gpuboost.callback.OptunaPruningCallback(trial, "test-rmse")
    ...     return min(gpuboost.cv(params, dtrain, 100, callbacks=[callback])["test-rmse-mean"])
    >>> optuna.create_study().optimize(score_trial, n_trials=20)  # doctest: +SKIP
    """

    def __init__(self, trial: Any, observation_key: str | None = None) -> None:
        self.trial = trial
        self.observation_key = observation_key

    def _check_direction(self, metric_name: str) -> None:
        metric = METRICS.get(metric_name.partition("@")[0].removesuffix("-"))
        study = getattr(self.trial, "study", None)  # a `FixedTrial` has none
        if metric and study and metric.maximize != (study.direction.name == "MAXIMIZE"):
            warnings.warn(
                f"The study's direction is {study.direction.name.lower()}, so pruning on "
                f"{metric_name} stops the best trials. Change observation_key or the direction",
                stacklevel=2,
            )

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        import optuna

        loop = model._get_boosting_loop()
        if loop.states[0].communicator.world_size > 1:
            raise ValueError("OptunaPruningCallback cannot report to a trial from several workers")
        observations = {
            f"{data_name}-{metric_name}": (metric_name, score)
            for data_name, scores in _get_latest_scores(evals_log).items()
            for metric_name, score in scores.items()
        }
        key = self.observation_key or next(reversed(observations), None)
        if key not in observations:
            raise ValueError(
                f"observation_key {key!r} is not a metric of an eval set: "
                f"the available ones are {list(observations)}"
            )
        metric_name, score = observations[key]
        if epoch == loop.first_round:
            self._check_direction(metric_name)
        self.trial.report(_get_mean_score(score), step=epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned(f"The trial was pruned in round {epoch}")
        return False


class LearningRateScheduler(TrainingCallback):
    """Set the learning rate of each round. This disables an estimator's hyperparameter search.

    Parameters
    ----------
    learning_rates : callable or sequence of float
        Round ``epoch`` uses ``learning_rates(epoch)`` or ``learning_rates[epoch]``. When training
        continues from ``xgb_model``, a sequence can cover either all rounds or exactly the new
        ones.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[0], [1]], [0, 1])
    >>> scheduler = gpuboost.callback.LearningRateScheduler([1.0, 0.5])
    >>> gpuboost.train({"device": "numpy"}, dtrain, 2, callbacks=[scheduler]).predict(dtrain)
    array([0.1875, 0.8125])
    """

    def __init__(self, learning_rates: Callable[[int], float] | Sequence[float]) -> None:
        if not callable(learning_rates) and not hasattr(learning_rates, "__len__"):
            raise TypeError(f"learning_rates must be a function or a list, not {learning_rates!r}")
        self.learning_rates = learning_rates

    def align_to_first_round(self, first_round: int, n_rounds: int) -> "LearningRateScheduler":
        """Return a scheduler indexed by ``epoch``, so that a fit can resume at any of its rounds.

        The fit has ``n_rounds`` rounds from ``first_round``. This is not part of the public API.
        """
        if callable(self.learning_rates) or len(self.learning_rates) != n_rounds:
            return self
        return LearningRateScheduler([0.0] * first_round + list(self.learning_rates))

    def _limit_batch_rounds(self, epoch: int, n_rounds: int) -> int:
        return 1 if callable(self.learning_rates) else n_rounds  # a function may read the scores

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        rates = self.learning_rates
        loop = model._get_boosting_loop()
        if callable(rates):
            rate = rates(epoch)
        elif len(rates) >= loop.end_round:
            rate = rates[epoch]
        elif len(rates) == loop.end_round - loop.first_round:
            rate = rates[epoch - loop.first_round]
        else:
            raise ValueError(f"learning_rates has {len(rates)} values for {loop.end_round} rounds")
        model.set_param("learning_rate", rate)
        return False


class TrainingCheckPoint(TrainingCallback):
    """Save the model periodically, as ``<directory>/<name>_<epoch>.json``.

    The file holds the rounds from 0 to ``epoch``. Pass it as ``xgb_model`` to resume training.

    Parameters
    ----------
    directory : str or os.PathLike
        The output directory. It is created if it does not exist.
    name : str, default="model"
        The prefix of the file names.
    as_pickle : bool, default=False
        Whether to write a pickled ``Booster``, with the suffix ".pkl", instead of a model file.
    interval : int, default=100
        A file is written whenever ``epoch`` is a positive multiple of this.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[0], [1]], [0, 1])
    >>> checkpoint = gpuboost.callback.TrainingCheckPoint("checkpoints", interval=2)
    >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 4, callbacks=[checkpoint])
    >>> gpuboost.Booster(model_file="checkpoints/model_2.json").num_boosted_rounds()
    3
    """

    default_format = "json"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        name: str = "model",
        as_pickle: bool = False,
        interval: int = 100,
    ) -> None:
        self.directory = Path(directory)
        self.name = name
        self.as_pickle = as_pickle
        self.interval = validate_integer("interval", interval, 1)

    def before_training(self, model: Booster) -> Booster:
        self.directory.mkdir(parents=True, exist_ok=True)
        return model

    def _limit_batch_rounds(self, epoch: int, n_rounds: int) -> int:
        return min(n_rounds, -epoch % self.interval + 1)  # the batch ends at the next checkpoint

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        if epoch and epoch % self.interval == 0:
            suffix = "pkl" if self.as_pickle else "json"
            content = pickle.dumps(model) if self.as_pickle else model.save_raw()
            write_file_atomically(self.directory / f"{self.name}_{epoch}.{suffix}", content)
        return False


def _get_latest_scores(history: EvalHistory) -> dict[str, dict[str, Any]]:
    return {
        data_name: {metric_name: scores[-1] for metric_name, scores in metric_history.items()}
        for data_name, metric_history in history.items()
    }


def format_latest_scores(history: EvalHistory, show_stdv: bool) -> list[str]:
    """Return ``<data_name>-<metric_name>:<score>`` for each score of the last round."""
    entries = []
    for data_name, scores in _get_latest_scores(history).items():
        for metric_name, score in scores.items():
            entry = f"{data_name}-{metric_name}:{_get_mean_score(score):.5f}"
            if show_stdv and isinstance(score, tuple):
                entry += f"+{score[1]:.5f}"
            entries.append(entry)
    return entries


class EvaluationMonitor(TrainingCallback):
    """Print the metrics every ``period`` rounds, and after the last round.

    Parameters
    ----------
    rank : int, default=0
        Accepted for compatibility with XGBoost, and ignored.
    period : int, default=1
        The number of rounds between two lines.
    show_stdv : bool, default=False
        In ``cv``, whether to append the standard deviation over the folds to each score.
    logger : callable, optional
        Receives each line, including its newline. The default is ``sys.stdout.write``.

    Examples
    --------
    >>> import gpuboost
    >>> dtrain = gpuboost.DMatrix([[0], [1]], [0, 1])
    >>> callbacks = [gpuboost.callback.EvaluationMonitor(period=5)]
    >>> evals = [(dtrain, "train")]
    >>> booster = gpuboost.train({"device": "numpy"}, dtrain, 3, evals, callbacks=callbacks)
    [0] train-rmse:0.42500
    [2] train-rmse:0.30706
    """

    def __init__(
        self,
        rank: int = 0,
        period: int = 1,
        show_stdv: bool = False,
        logger: Callable[[str], Any] | None = None,
    ) -> None:
        self.period = validate_integer("period", period, 1)
        self.show_stdv = show_stdv
        self.logger = logger
        self._unsaid = ""  # the pending line: the latest scores, if they have not been printed

    def _limit_batch_rounds(self, epoch: int, n_rounds: int) -> int:
        return n_rounds

    def _flush_pending_line(self) -> None:
        if self._unsaid:
            write_line = self.logger or sys.stdout.write
            write_line(self._unsaid)
        self._unsaid = ""

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalHistory) -> bool:
        if evals_log:
            entries = format_latest_scores(evals_log, self.show_stdv)
            self._unsaid = "\t".join([f"[{epoch}]", *entries]) + "\n"
        if epoch % self.period == 0:
            self._flush_pending_line()
        return False

    def after_training(self, model: Booster) -> Booster:
        self._flush_pending_line()
        return model
