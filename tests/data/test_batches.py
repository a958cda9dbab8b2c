"""Training on batches gives the same model as training on the concatenated table."""

from itertools import pairwise

import numpy as np
import pytest

from gpuboost import DataIter, DMatrix, cv, train
from gpuboost.backends.cuda import CudaBackend, pages
from gpuboost.data import quantile_sketch
from gpuboost.utils import memmap
from tests.datasets import make_linear_data, make_random_case
from tests.objectives.cases import OBJECTIVE_CASES, make_dmatrix_kwargs

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")


@pytest.fixture(autouse=True)
def _reduce_size_thresholds(monkeypatch):
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS", 300)
    monkeypatch.setattr(quantile_sketch, "_MIN_SAMPLE_ROWS_PER_BIN", 1)
    monkeypatch.setattr(memmap, "MIN_MEMMAP_BYTES", 1000)


def slice_fields(fields, rows):
    return {name: values[rows] for name, values in fields.items() if values is not None}


def split_into_batches(fields, seed=0):
    """Return batches of random sizes. The first batch is empty."""
    n_rows = len(fields["data"])
    split_indices = np.sort(np.random.default_rng(seed).integers(n_rows, size=4))
    offsets = [0, 0, *split_indices, n_rows]
    return [slice_fields(fields, slice(start, stop)) for start, stop in pairwise(offsets)]


def make_random_params_and_fields(seed):
    """Return ``train`` parameters and ``DMatrix`` keywords. Seeds from 100 use more parameters."""
    model, X, y, weights = make_random_case(seed, has_advanced_params=seed >= 100)
    params = model.get_xgb_params()
    is_classification = seed % 3 != 0
    if is_classification and y.max() > 1:
        params["objective"] = "multi:softprob"
    return params, {"data": X, "label": y, "weight": weights}


@pytest.mark.parametrize("seed", [*range(7, 34, 4), *range(100, 118, 4)])
def test_random_batches_match_in_memory_training(on_device, seed):
    params, fields = make_random_params_and_fields(seed)
    in_memory_data = DMatrix(**fields)
    batched_data = DMatrix(split_into_batches(fields, seed))
    expected = train(params | on_device, in_memory_data, 3)
    actual = train(params | on_device, batched_data, 3)
    assert actual.save_raw() == expected.save_raw()
    np.testing.assert_array_equal(actual.predict(batched_data), expected.predict(in_memory_data))


@pytest.mark.parametrize("seed", [12, 13, 15, 16, 101, 114, 115, 117])
def test_bins_that_exceed_device_memory_are_paged(cuda_backend, seed, monkeypatch):
    params, fields = make_random_params_and_fields(seed)
    if seed % 2:
        params["subsample"] = 0.7
    eval_fields = slice_fields(fields, slice(None, None, -1))

    def train_with_history(device, dtrain, deval):
        history = {}
        evals = [(deval, "reversed")]
        booster = train(params | {"device": device}, dtrain, 3, evals, evals_result=history)
        return booster.save_raw(), history

    expected = train_with_history("numpy", DMatrix(**fields), DMatrix(**eval_fields))

    uploaded_row_counts = []
    upload_array = cuda_backend.upload_array

    def record_bin_upload(self, array):
        if array.ndim == 2 and array.dtype.kind == "u":
            uploaded_row_counts.append(array.shape[1])
        return upload_array(array)

    monkeypatch.setattr(CudaBackend, "get_memory_info", lambda self: (10, 10))
    monkeypatch.setattr(CudaBackend, "get_histogram_budget", lambda self: 1 << 24)
    monkeypatch.setattr(CudaBackend, "upload_array", record_bin_upload)
    monkeypatch.setattr(pages, "PAGE_BYTES", fields["data"].size // 3)
    dtrain = DMatrix(split_into_batches(fields))
    deval = DMatrix(split_into_batches(eval_fields))
    assert train_with_history("cuda", dtrain, deval) == expected
    assert 0 < max(uploaded_row_counts) < len(fields["data"]) // 2


def test_queries_that_span_batches_with_early_stopping_cv_and_continued_training():
    fields = make_dmatrix_kwargs("ndcg mean")
    query_ids = np.repeat(range(34), fields.pop("group"))
    fields["qid"] = np.random.default_rng(0).permutation(query_ids)
    params = OBJECTIVE_CASES["ndcg mean"][2] | {"subsample": 0.8}

    def compute_results(dtrain):
        stopped_booster = train(params, dtrain, 20, early_stopping_rounds=2)
        continued_booster = train({}, dtrain, 2, xgb_model=stopped_booster)
        contributions = continued_booster.predict(dtrain, pred_contribs=True).tolist()
        cv_history = cv(params, dtrain, 2, as_pandas=False)
        return continued_booster.save_raw(), cv_history, contributions

    expected = compute_results(DMatrix(**fields))
    assert compute_results(DMatrix(split_into_batches(fields))) == expected


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize(
    ("dtypes", "feature_types"),
    [
        (("f4", "f8"), None),
        (("f4", "f8"), ["c", "c"]),
        (("f2", "f4"), None),
        (("f4", "i2"), None),
        (("i1", "f2"), None),
        (("f4", "i4"), None),
    ],
)
def test_batches_of_mixed_dtypes_match_the_concatenated_table(container, dtypes, feature_types):
    rng = np.random.default_rng(0)
    arrays = [rng.choice([-9.9, 0.1, 1.3, 2.7], (40, 2)).astype(dtype) for dtype in dtypes]
    y = rng.normal(size=80)
    options = {"missing": -9.9, "feature_types": feature_types}
    concatenated = DMatrix(container(np.concatenate(arrays)), y, **options)
    batches = DMatrix(list(zip(map(container, arrays), np.split(y, 2), strict=True)), **options)
    expected = train({"device": "numpy"}, concatenated, 2)
    assert train({"device": "numpy"}, batches, 2).save_raw() == expected.save_raw()
    np.testing.assert_array_equal(expected.predict(batches), expected.predict(concatenated))


class ListDataIter(DataIter):
    """A ``DataIter`` over a list of batch dicts."""

    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def reset(self):
        self.remaining_batches = list(self.batches)

    def next(self, input_data):
        if not self.remaining_batches:
            return False
        input_data(**self.remaining_batches.pop(0))
        return True


def test_all_source_types_give_identical_models(tmp_path):
    X, y = make_linear_data(1000)
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(1000) ** 2)
    frame["kind"] = [None] * 400 + [f"k{row_index // 100}" for row_index in range(600)]
    frame["rare"] = np.arange(1000) == 777
    frame["day"] = pd.date_range("2020", periods=1000)
    y += 50 * frame["rare"].to_numpy()
    expected = train({"subsample": 0.99}, DMatrix(frame, y), 3).save_raw()
    assert b'"feature":[4,' in expected  # a root splits on "rare"
    batches = split_into_batches({"data": frame, "label": y})

    parquet_directory = tmp_path / "dataset"
    parquet_directory.mkdir()
    frame["kind"] = frame["kind"].astype(object)  # the first files then have the null type
    for file_index in range(20):
        rows = frame.assign(y=y)[50 * file_index : 50 * (file_index + 1)]
        rows.to_parquet(parquet_directory / f"{file_index}.parquet", row_group_size=29)

    # Columns are matched by name, so their order may differ from that of the first batch.
    tuple_batches = [(batches[0]["data"], batches[0]["label"])]
    tuple_batches += [(batch["data"][frame.columns[::-1]], batch["label"]) for batch in batches[1:]]
    for dtrain in (
        DMatrix(tuple_batches),
        DMatrix(lambda: iter(tuple_batches), cache_dir=tmp_path),
        DMatrix(ListDataIter(batches, cache_prefix=str(tmp_path / "cache"))),
        DMatrix([batch["data"] for batch in batches], y),
        DMatrix(parquet_directory, label="y"),
    ):
        assert train({"subsample": 0.99}, dtrain, 3).save_raw() == expected
    assert list(tmp_path.iterdir()) == [parquet_directory]


def is_memory_mapped(array):
    while array is not None and not isinstance(array, np.memmap):
        array = array.base
    return array is not None


def test_bins_and_labels_are_memory_mapped_with_cache_dir(tmp_path):
    dtrain = DMatrix([make_linear_data(100)], cache_dir=tmp_path)
    train({"device": "cpu"}, dtrain, 1)
    bins = dtrain.encoding_cache[True]._cache["bins"][1][1]
    assert is_memory_mapped(bins.columns)
    assert is_memory_mapped(bins.tiles)
    assert is_memory_mapped(dtrain.label)


def test_invalid_sources_raise_descriptive_errors(tmp_path):
    X, y = make_linear_data(100)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": X[:, 0]})
    conflicting_order_batches = [
        (frame.assign(a=pd.Categorical(["x", "y"] * 50, categories, ordered=True)), y)
        for categories in (["x", "y"], ["y", "x"])
    ]
    (tmp_path / "text.csv").write_text("a,b\n1,2\n")
    first_pass = iter([[X, X]])

    def get_shrinking_batches():
        return next(first_pass, [X])

    for source, options, message in [
        (iter([(X, y)]), {}, "read several times"),
        (lambda: [(X, rng.permutation(y))], {}, "changed between passes"),
        (get_shrinking_batches, {"label": [*y, *y]}, "number of rows"),
        ([(frame, y), (frame.astype(str), y)], {}, "'a'.*numbers in one partition and text"),
        (conflicting_order_batches, {}, "'a'.*ordered categories that differ"),
        ([(frame, y), (frame.assign(b=1), y)], {}, "'b' is in only some"),
        ([(X, y), (X,)], {}, "Only some of the batches have a label"),
        ([frame], {"label": "y"}, "label names the column 'y'"),
        ([(X[:0], y[:0])], {}, "no rows"),
        (tmp_path / "text.csv", {}, r"text\.csv.*not Parquet"),
        (tmp_path / "nonexistent", {}, "nonexistent"),
        ([(X, y)], {"cache_dir": tmp_path / "nonexistent"}, "cache_dir.*nonexistent"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            train({}, DMatrix(source, **options), 1)
