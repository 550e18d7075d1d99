"""Small workloads of many kinds, each written the way that its users write it.

Every score is positive and lower is better. It is taken on held-out data where there is any.
"""

from collections.abc import Callable

from benchmarks import tasks
from benchmarks.training import Task
from benchmarks.zoo import (
    control,
    generative,
    language,
    pretrained,
    science,
    sequences,
    tables,
    vision,
)

DEVELOPMENT: dict[str, Callable[[], Task]] = {
    "moons": lambda: tasks.paper(size=2000, steps=100),
    "mlp": tables.mlp,
    "raw regression": tables.raw_regression,
    "factorisation": tables.factorisation,
    "variational inference": generative.variational_inference,
    "vae": generative.vae,
    "bag of words": language.bag_of_words,
    "transformer": language.transformer,
    "fused gpt": language.fused_gpt,
    "siren": vision.siren,
    "poisson pinn": science.poisson,
    "ppo": control.ppo,
    "fine-tuning": pretrained.fine_tuning,
    "lora": pretrained.lora,
    "lstm": language.lstm,
    "mixture of experts": language.mixture_of_experts,
    "resnet": vision.resnet,
    "vision transformer": vision.vision_transformer,
    "graph net": tables.graph_net,
    "flow matching": generative.flow_matching,
    "neural ode": science.neural_ode,
    "wave pinn": science.wave,
    "feature grid": vision.feature_grid,
    "linear recurrence": language.linear_recurrence,
    "mixer": vision.mixer,
    "wide classifier": vision.wide_classifier,
    "two towers": vision.two_towers,
    "click model": tables.click_model,
    "coupling flow": generative.coupling_flow,
    "operator net": science.operator_net,
    "raw table": tables.raw_table,
}

# KSGD ran on these only once its design was finished.
SET_ASIDE: dict[str, Callable[[], Task]] = {
    "gru": sequences.gru,
    "post-norm encoder": sequences.post_norm_encoder,
    "forecaster": sequences.forecaster,
    "skip-gram": sequences.skip_gram,
    "diffusion": generative.diffusion,
    "mixture density": generative.mixture_density,
    "census": tables.census,
    "force field": science.force_field,
    "splats": vision.splats,
}
WORKLOADS = DEVELOPMENT | SET_ASIDE
