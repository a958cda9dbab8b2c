"""Which fits can train an ensemble, and which objectives allow an additive base."""

from gpuboost.formulas.links import EXP_LINK, EXPM1_LINK, SIGMOID_LINK, SOFTMAX_LINK
from gpuboost.objectives.base import Objective
from gpuboost.objectives.elementwise import ElementwiseObjective
from gpuboost.objectives.expectile import ExpectileError
from gpuboost.objectives.registry import create_objective
from gpuboost.parameters.ensemble import MEMBER_PARAM_NAMES, Member
from gpuboost.parameters.model_params import MODEL_PARAMETERS
from gpuboost.training.state import BoostingConfig

# The margins of these links have no unit, so a limit on a Newton step can be a constant.
LOGARITHMIC_LINKS = (EXP_LINK, EXPM1_LINK, SIGMOID_LINK, SOFTMAX_LINK)
# Together with the objectives' parameters. Any other one must have its default value.
_SUPPORTED_PARAM_NAMES = frozenset(
    (
        *MEMBER_PARAM_NAMES,
        *("objective", "n_estimators", "learning_rate", "base_score", "random_state", "num_class"),
        *("max_leaves", "grow_policy", "max_bin", "max_cat_threshold", "max_delta_step"),
        *("reg_alpha", "gamma", "colsample_bytree", "colsample_bylevel"),
        *("monotone_constraints", "interaction_constraints", "quantile_calibration"),
    )
)


def find_unsupported_setting(config: BoostingConfig) -> str | None:
    """Describe a setting of ``config`` that an ensemble cannot apply, or return None."""
    if config.custom_objective is not None:
        return "a custom objective"
    if config.update is not None:
        return 'process_type="update"'
    for name, value in config.params.to_dict().items():
        is_supported = name in _SUPPORTED_PARAM_NAMES or name in config.params.objective_params
        if not is_supported and value != MODEL_PARAMETERS[name].default:
            return f"{name}={value!r}"
    return None


def has_smooth_row_loss(objective: Objective) -> bool:
    """Whether Newton steps converge on the loss, which a base and target statistics need."""
    if not isinstance(objective, ElementwiseObjective):
        return False
    if isinstance(objective, ExpectileError) and len(objective.alphas) > 1:
        return False  # its outputs depend on each other, so simultaneous steps overshoot
    return objective.is_label_scaled or objective.get_response_link() in LOGARITHMIC_LINKS


def check_ensemble_is_supported(config: BoostingConfig, members: list[Member]) -> None:
    setting = find_unsupported_setting(config)
    if setting is not None:
        raise ValueError(f"ensemble cannot be combined with {setting}")
    needs_row_loss = any(member.additive_base or member.target_statistics for member in members)
    if needs_row_loss and not has_smooth_row_loss(create_objective(config.params)):
        raise ValueError(
            f"ensemble has additive_base or target_statistics, which {config.params.objective} "
            "does not support"
        )
