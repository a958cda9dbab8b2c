"""Create the training states of an ensemble's members, which share one training set."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuboost.backends.protocol import Array, Backend
from gpuboost.data.bin_edges import BinEdges
from gpuboost.data.dataset import Dataset
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.ensemble import Member
from gpuboost.training.binned_dataset import EncodedTable, get_encoded_table
from gpuboost.training.ensemble.additive_base import AdditiveBase, fit_additive_base
from gpuboost.training.ensemble.derived_features import (
    RANDOM_COPIES,
    DerivedTable,
    encode_target_statistics,
    has_target_statistic,
    list_source_features,
    sample_thresholds,
)
from gpuboost.training.ensemble.host_data import HostBins, HostGradients, download_columns
from gpuboost.training.state import BoostingConfig, TrainingState
from gpuboost.tree.constraints import normalize_constraints

_COPIES_PER_TREE = 2  # on average, of each feature with random thresholds


@dataclass
class _BinnedTable(EncodedTable):
    """An encoding whose ``source`` is already binned with ``bin_edges``."""

    bin_edges: Any = None

    def _bin_source(self, backend: Backend, bin_edges: BinEdges) -> Array:
        return backend.upload_if_fits(self.source)

    def _compute_edges_and_columns(self, backend: Backend, max_bin: int) -> tuple[BinEdges, Array]:
        return self.bin_edges, self._bin_source(backend, self.bin_edges)


class MemberFactory:
    """Computes the additive base and each kind of derived features once, for all members.

    The datasets are sorted by group, and ``training_set`` has no rows of zero weight. The methods
    are collective operations. A ``config.initial_model`` must have no trees. In a list of datasets,
    the training set precedes the eval sets.
    """

    def __init__(
        self,
        backend: Backend,
        config: BoostingConfig,
        training_set: Dataset,
        eval_sets: list[Dataset],
    ) -> None:
        self.backend = backend
        self.config = config
        self.datasets = [training_set, *eval_sets]
        self.objective = create_objective(config.params)
        self.base_margins = self._compute_base_margins(training_set)
        schema = config.initial_model.schema if config.initial_model else None
        self._encoded = get_encoded_table(
            training_set, schema, backend, is_training=True, max_bin=config.params.max_bin
        )
        self.schema = self._encoded.schema
        self._params = normalize_constraints(config.params, self.schema)
        self._host_bins: list[HostBins] = []
        self._base: AdditiveBase | None = None
        self._tables: dict[tuple[bool, bool], tuple[DerivedTable, list[EncodedTable]]] = {}

    def _compute_base_margins(self, training_set: Dataset) -> np.ndarray:
        if self.config.initial_model:
            return self.config.initial_model.base_margins
        label_info = self.objective.build_label_info(training_set.upload_label_info(self.backend))
        n_outputs = self.objective.count_outputs(label_info)
        has_custom_gradients = self.config.custom_objective is not None
        return self.objective.compute_base_margins(label_info, n_outputs, has_custom_gradients)

    def get_host_bins(self) -> list[HostBins]:
        """Return the bins of each dataset."""
        if not self._host_bins:
            backend = self.backend
            bin_edges, matrix = self._encoded.get_training_bins(backend, self._params.max_bin)
            all_columns = [matrix.columns]
            for dataset in self.datasets[1:]:
                encoded = get_encoded_table(dataset, self.schema, backend, is_training=False)
                all_columns.append(encoded.get_binned_columns(backend, bin_edges))
            self._host_bins = [
                HostBins(
                    dataset, self.schema, bin_edges, download_columns(backend, columns, bin_edges)
                )
                for dataset, columns in zip(self.datasets, all_columns, strict=True)
            ]
        return self._host_bins

    def get_base(self) -> AdditiveBase:
        if self._base is None:
            directions = self._params.monotone_constraints
            training_bins = self.get_host_bins()[0]
            self._base = fit_additive_base(
                self.objective, training_bins, self.base_margins, directions
            )
        return self._base

    def _derive_table(self, member: Member) -> tuple[DerivedTable, list[EncodedTable]]:
        training_bins, *eval_bins = self.get_host_bins()
        seed = self._params.random_state
        features = list_source_features(training_bins)
        if member.target_statistics:
            if member.random_thresholds:  # the copies of a categorical column would be wasted
                features = [item for item in features if not has_target_statistic(item.column)]
            gradients = HostGradients(self.objective, self.datasets[0], self.base_margins)
            grad, _ = gradients.compute_gradients(0.0)
            features += encode_target_statistics(training_bins, grad, seed)
        if member.random_thresholds:
            features = sample_thresholds(features, seed)
        table = DerivedTable(features, self.schema)
        all_columns = [
            table.build_training_columns(),
            *(table.transform_columns(bins.columns) for bins in eval_bins),
        ]
        encodings: list[EncodedTable] = [
            _BinnedTable(
                table.schema, columns, None, is_schema_inferred=True, bin_edges=table.bin_edges
            )
            for columns in all_columns
        ]
        encodings[0].global_row_indices = self._encoded.global_row_indices
        return table, encodings

    def create_state(
        self, member: Member, member_index: int = 0
    ) -> tuple[TrainingState, DerivedTable | None]:
        """Return the state, and the derived features that its trees split on, if there are any."""
        config = self.config
        seed = self._params.random_state + member_index
        params = replace(self._params, random_state=seed, **member.params)
        datasets = [copy.copy(dataset) for dataset in self.datasets]
        if not member.is_plain:
            # With its own base margin, an eval set of the training rows also gets its own margins.
            # It needs them, because training reads other target statistics than prediction.
            for dataset, bins in zip(datasets, self.get_host_bins(), strict=True):
                offsets = np.zeros(dataset.num_row())
                if member.additive_base:
                    offsets = self.get_base().predict_offsets(bins)
                dataset.base_margin = (dataset.get_initial_margins(self.base_margins) + offsets).T
        table = None
        key = (member.target_statistics, member.random_thresholds)
        if any(key):
            if key not in self._tables:
                self._tables[key] = self._derive_table(member)
            table, encodings = self._tables[key]
            for index, (dataset, encoding) in enumerate(zip(datasets, encodings, strict=True)):
                dataset.encoding_cache = {index == 0: encoding}
            params = table.convert_constraints(params)
            if config.initial_model:
                model = replace(config.initial_model, schema=table.schema, attributes={})
                config = replace(config, initial_model=model)
        if member.random_thresholds:
            fraction = _COPIES_PER_TREE / RANDOM_COPIES
            params = replace(params, colsample_bytree=params.colsample_bytree * fraction)
        eval_sets = {str(index): dataset for index, dataset in enumerate(datasets[1:])}
        config = replace(config, params=params)
        return TrainingState(self.backend, config, datasets[0], eval_sets), table
