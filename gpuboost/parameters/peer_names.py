"""LightGBM's and CatBoost's names, and what to use instead. They are only used in error messages.

Each table maps advice to the names that it applies to, aliases included.
"""

_PARAMETER_ADVICE = {
    "n_estimators, or num_boost_round in train": (
        "iterations num_iterations num_iteration n_iter max_iter num_tree num_trees num_round "
        "num_rounds nrounds num_boost_round"
    ),
    "learning_rate": "shrinkage_rate",
    "max_depth": "depth",
    'max_leaves, with grow_policy="lossguide" and max_depth=0': (
        "num_leaves num_leaf max_leaf max_leaf_nodes"
    ),
    "min_child_weight": (
        "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian"
    ),
    "min_child_weight, which limits the sum of hessians instead of the row count": (
        "min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf"
    ),
    "gamma": "min_gain_to_split min_split_gain",
    "reg_alpha": "lambda_l1 l1_regularization",
    "reg_lambda": "lambda_l2 l2_regularization l2_leaf_reg",
    "max_delta_step": "max_tree_output max_leaf_output poisson_max_delta_step",
    "subsample": "bagging_fraction bagging sub_row",
    "subsample, which samples rows for every tree": (
        "bagging_freq subsample_freq bagging_temperature"
    ),
    "subsample and sampling_method": (
        "bootstrap_type data_sample_strategy top_rate other_rate mvs_reg"
    ),
    "colsample_bytree": "feature_fraction sub_feature",
    "colsample_bylevel": "rsm",
    "colsample_bynode": "feature_fraction_bynode sub_feature_bynode",
    "max_bin": "max_bins border_count max_bin_by_feature",
    "max_cat_to_onehot": "one_hot_max_size",
    'the category dtype, or "c" in feature_types': (
        "categorical_feature categorical_features categorical_column cat_feature cat_features "
        "cat_column"
    ),
    "monotone_constraints": "monotone_constraint monotonic_cst mc",
    "booster": "boosting boosting_type boost",
    "rate_drop": "drop_rate",
    "sample_type": "uniform_drop",
    "objective": "loss_function objective_type application app loss",
    "num_class": "num_classes classes_count",
    "base_score": "boost_from_average",
    "huber_slope": "fair_c",
    "class_weight of GPUBoostClassifier, or scale_pos_weight": (
        "is_unbalance unbalance unbalanced_sets class_weights auto_class_weights "
        "pos_bagging_fraction pos_bagging pos_sub_row pos_subsample "
        "neg_bagging_fraction neg_bagging neg_sub_row neg_subsample"
    ),
    "lambdarank_num_pair_per_sample": "lambdarank_truncation_level",
    "lambdarank_normalization": "lambdarank_norm",
    "lambdarank_unbiased and lambdarank_bias_norm": "lambdarank_position_bias_regularization",
    "ndcg_exp_gain": "label_gain",
    "eval_metric": "metric metrics metric_types custom_metric custom_loss",
    'eval_metric, as in "ndcg@10"': "eval_at ndcg_at ndcg_eval_at map_at map_eval_at",
    "early_stopping_rounds of an estimator, train or cv": (
        "early_stopping_round early_stopping n_iter_no_change od_wait od_type od_pval "
        "use_best_model"
    ),
    "metric_name of callback.EarlyStopping": "first_metric_only",
    "min_delta of callback.EarlyStopping": "early_stopping_min_delta",
    "validation_fraction": "eval_fraction",
    "missing=0": "zero_as_missing",
    "random_state": (
        "random_seed bagging_seed bagging_fraction_seed feature_fraction_seed data_random_seed "
        "data_seed drop_seed extra_seed objective_seed"
    ),
    "n_jobs": "num_threads num_thread nthreads thread_count",
    'device, as in "cuda:0"': (
        "device_type task_type devices gpu_device_id gpu_device_id_list gpu_platform_id"
    ),
    "verbosity, or verbose of fit and verbose_eval of train": (
        "verbose logging_level metric_period metric_freq output_freq"
    ),
    "callback.TrainingCheckPoint": (
        "snapshot_freq save_period save_snapshot snapshot_file snapshot_interval"
    ),
}
_PARAMETERS_WITHOUT_EQUIVALENT = (
    # LightGBM
    "bagging_by_query bin_construct_sample_cnt subsample_for_bin cat_l2 cat_smooth cegb_tradeoff "
    "cegb_penalty_split cegb_penalty_feature_lazy cegb_penalty_feature_coupled deterministic "
    "enable_bundle is_enable_bundle extra_tree extra_trees feature_contri feature_contrib "
    "feature_penalty feature_pre_filter force_col_wise force_row_wise forcedbins_filename "
    "forcedsplits_filename forced_splits gpu_use_dp histogram_pool_size is_enable_sparse "
    "enable_sparse linear_lambda linear_tree linear_trees max_drop min_data_in_bin "
    "min_data_per_group monotone_constraints_method monotone_constraining_method mc_method "
    "monotone_penalty monotone_splits_penalty mc_penalty ms_penalty num_gpu num_grad_quant_bins "
    "num_machines path_smooth quant_train_renew_leaf refit_decay_rate reg_sqrt sigmoid "
    "stochastic_rounding tree_learner tree_learner_type tree_type use_missing use_quantized_grad "
    "xgboost_dart_mode "
    # CatBoost
    "allow_const_label allow_writing_files approx_on_full_history best_model_min_trees class_names "
    "combinations_ctr counter_calc_method ctr_leaf_count_limit diffusion_temperature "
    "embedding_features feature_border_type first_feature_use_penalties fold_len_multiplier "
    "fold_permutation_block gpu_ram_part has_time ignored_features langevin "
    "leaf_estimation_backtracking leaf_estimation_iterations leaf_estimation_method "
    "max_ctr_complexity model_shrink_mode model_shrink_rate model_size_reg nan_mode "
    "penalties_coefficient per_feature_ctr per_float_feature_quantization posterior_sampling "
    "random_score_type random_strength sampling_frequency sampling_unit score_function simple_ctr "
    "target_border text_features train_dir used_ram_limit"
)
# In the next two tables, the names are in lower case.
_OBJECTIVE_ADVICE = {
    "'reg:squarederror'": (
        "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse "
        "multirmse"
    ),
    "'reg:absoluteerror'": "regression_l1 l1 mean_absolute_error mae",
    "'reg:absoluteerror' with weights 1 / max(abs(y), 1)": "mape mean_absolute_percentage_error",
    "'reg:pseudohubererror' with huber_slope": "huber fair logcosh",
    "'reg:quantileerror' with quantile_alpha": "quantile multiquantile",
    "'reg:expectileerror' with expectile_alpha": "expectile",
    "'reg:normal'": "rmsewithuncertainty",
    "'count:poisson'": "poisson",
    "'reg:gamma'": "gamma",
    "'reg:tweedie'": "tweedie",
    "'binary:logistic'": "binary logloss multilogloss multicrossentropy",
    "'reg:logistic'": "cross_entropy xentropy cross_entropy_lambda xentlambda crossentropy",
    "'multi:softprob'": (
        "multiclass softmax multiclassova multiclass_ova ova ovr multiclassonevsall"
    ),
    "'rank:ndcg'": (
        "lambdarank rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart yetirank yetirankpairwise "
        "lambdamart"
    ),
    "'rank:pairwise'": "pairlogit pairlogitpairwise",
    "'survival:cox'": "cox",
    "'survival:aft'": "survivalaft",
}
_METRIC_ADVICE = {
    "'rmse'": (
        "l2 mse mean_squared_error regression regression_l2 l2_root root_mean_squared_error rmse "
        "multirmse"
    ),
    "'rmsle'": "msle",
    "'mae'": "l1 mean_absolute_error regression_l1 mae",
    "'mape'": "mean_absolute_percentage_error mape",
    "'mphe' with huber_slope": "huber fair",
    "'quantile' with quantile_alpha": "quantile multiquantile",
    "'expectile' with expectile_alpha": "expectile",
    "'normal-nloglik'": "rmsewithuncertainty",
    "'poisson-nloglik'": "poisson",
    "'gamma-nloglik'": "gamma",
    "'gamma-deviance'": "gamma_deviance",
    "'tweedie-nloglik@p'": "tweedie",
    "'logloss'": "binary binary_logloss cross_entropy xentropy logloss crossentropy multilogloss",
    "'error'": "binary_error",
    "'error' or 'merror', which are 1 - accuracy": "accuracy zerooneloss",
    "'mlogloss'": "multi_logloss multiclass softmax",
    "'merror'": "multi_error",
    "'auc'": "auc auc_mu",
    "'aucpr'": "average_precision prauc",
    "'ndcg'": "ndcg lambdarank rank_xendcg",
    "'map'": "map mean_average_precision",
    "'pre@k'": "precisionat",
}


def _format_advice(advice_table: dict[str, str], name: str) -> str:
    for advice, names in advice_table.items():
        if name in names.split():
            return f" It is a name from LightGBM or CatBoost: use {advice}."
    return ""


def format_parameter_advice(name: str) -> str:
    """Return a sentence that names gpuboost's equivalent, or "" if ``name`` is not a peer's."""
    if name in _PARAMETERS_WITHOUT_EQUIVALENT.split():
        return " It is a parameter of LightGBM or CatBoost that has no equivalent: remove it."
    return _format_advice(_PARAMETER_ADVICE, name)


def _strip_options(name: str) -> str:
    """Return the lower-case name in CatBoost's syntax, such as "Quantile:alpha=0.1"."""
    return (name.partition(":")[0] if "=" in name else name).lower()


def format_objective_advice(name: str) -> str:
    return _format_advice(_OBJECTIVE_ADVICE, _strip_options(name))


def format_metric_advice(name: str) -> str:
    return _format_advice(_METRIC_ADVICE, _strip_options(name))
