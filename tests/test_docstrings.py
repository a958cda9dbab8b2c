"""The public docstrings match the code, their examples run, and the generated docs are current."""

import doctest
import inspect
import re

import pytest

import gpuboost
from gpuboost.parameters.docstrings import SHARED_TEXTS, fill_docstring

docscrape = pytest.importorskip("numpydoc.docscrape")
pytest.importorskip("distributed")
generate_api = pytest.importorskip("docs.generate_api")

# Aliases are omitted: the first import path of each object is kept.
PUBLIC_PATHS = {
    api_object: path for path, api_object in reversed(generate_api.get_public_objects().items())
}
parametrize_public_objects = pytest.mark.parametrize(
    "api_object", PUBLIC_PATHS, ids=PUBLIC_PATHS.values()
)


def get_members(api_object):
    """Return the public members of a class that have their own docstring, by name."""
    if not inspect.isclass(api_object):
        return {}
    members = generate_api.get_public_members(api_object)
    for name in members:
        assert inspect.getdoc(getattr(api_object, name)), f"{name} has no docstring"
    return {name: member for name, member in members.items() if member.__doc__}


def get_callables(api_object):
    """Return ``api_object`` and its public methods."""
    return [api_object, *filter(inspect.isfunction, get_members(api_object).values())]


def parse_docstring(api_object):
    return docscrape.NumpyDocString(inspect.getdoc(api_object))


def run_examples(name, docstring):
    examples = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    result = runner.run(examples, out=report.append)
    assert result.failed == 0, "".join(report)


@pytest.fixture
def example_environment(tmp_path, monkeypatch):
    """A temporary working directory, and Matplotlib on the Agg backend."""
    pytest.importorskip("pandas")
    pytest.importorskip("matplotlib").use("Agg")
    monkeypatch.chdir(tmp_path)
    yield
    pytest.importorskip("matplotlib.pyplot").close("all")


def test_generated_pages_are_up_to_date():
    for path, expected_content in generate_api.generate_pages().items():
        is_up_to_date = path.read_text(encoding="utf-8") == expected_content
        assert is_up_to_date, f"{path.name} is out of date: run python docs/generate_api.py"


@parametrize_public_objects
def test_documented_parameters_match_signature(api_object):
    for function in get_callables(api_object):
        if function in generate_api.RESULT_CLASSES:
            continue
        expected_names = [name for name in inspect.signature(function).parameters if name != "self"]
        entries = parse_docstring(function)["Parameters"]
        documented_names = [
            name.lstrip("*") for entry in entries for name in entry.name.split(", ")
        ]
        assert documented_names == expected_names, function.__qualname__
        assert all(entry.desc for entry in entries), function.__qualname__


@parametrize_public_objects
def test_every_callable_has_example(api_object):
    for function in get_callables(api_object):
        is_overridden_in_class_example = f"def {function.__name__}(" in api_object.__doc__
        has_example = any(">>>" in line for line in parse_docstring(function)["Examples"])
        assert has_example or is_overridden_in_class_example, function.__qualname__


@parametrize_public_objects
def test_no_placeholder_is_left_unfilled(api_object):
    for member in [api_object, *get_members(api_object).values()]:
        assert not re.search(r"\{\w+\}$", member.__doc__, re.MULTILINE), member


@parametrize_public_objects
@pytest.mark.usefixtures("example_environment")
def test_examples_pass(api_object):
    """The example of a member continues a fresh run of the example of its class."""
    if api_object.__name__ == "Explanation":
        pytest.importorskip("shap")
    docstring = inspect.getdoc(api_object)
    run_examples(api_object.__name__, docstring)
    for name, member in get_members(api_object).items():
        run_examples(f"{api_object.__name__}.{name}", f"{docstring}\n\n{inspect.getdoc(member)}")


def test_package_example_passes():
    run_examples("gpuboost", gpuboost.__doc__)


def test_fill_docstring_expands_placeholder_without_wrapping_function():
    def predict(data):
        """Predict.

        Parameters
        ----------
        data : {X}
            An additional sentence.
        """

    assert fill_docstring(predict) is predict
    expected_entry = f"data : {SHARED_TEXTS['X']}\n    An additional sentence."
    assert inspect.getdoc(predict).endswith(expected_entry)


def test_fill_docstring_accepts_stripped_docstring():
    """``python -OO`` sets every ``__doc__`` to None."""

    def predict(data):
        pass

    assert fill_docstring(predict).__doc__ is None
