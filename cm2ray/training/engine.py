"""An optimizer step in one process. ``zero.py`` has the same step under DeepSpeed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd_config

from cm2ray.training.settings import Precision, TrainSettings

Batch = Mapping[str, Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# With the usual initial loss scale of 2**16, the first steps under fp16 overflow and are skipped.
INITIAL_SCALE_POWER = 10

_MOMENTS = ("exp_avg", "exp_avg_sq")


def compile_networks(module: nn.Module, **options: Any) -> None:
    """Compile each ``compilable`` submodule in place, so that weights keep their names.

    Each submodule first runs once eagerly, which builds the tables that depend on the input size.
    """
    # The graphs of an earlier stage would count towards the limit on recompiling.
    torch.compiler.reset()
    # The engines run the backward pass outside autocast. The backward graph is compiled together
    # with the forward graph, when a compiler error can still fall back to eager mode.
    autograd_config.backward_pass_autocast = "off"
    autograd_config.force_non_lazy_backward_lowering = True

    def compile_after_first_pass(submodule: nn.Module, *_: object) -> None:
        hooks.pop(submodule).remove()
        submodule.compile(dynamic=False, **options)

    submodules = (
        submodule for submodule in module.modules() if getattr(submodule, "compilable", False)
    )
    hooks = {
        submodule: submodule.register_forward_hook(compile_after_first_pass)
        for submodule in submodules
    }


def _build_parameter_groups(
    parameters: Mapping[str, nn.Parameter], settings: TrainSettings
) -> list[dict[str, Any]]:
    """AdamW's parameter groups: one for each pair of learning rate and weight decay."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        is_backbone = "trunk" in name.split(".")
        learning_rate = settings.lr
        if settings.new_lr and not is_backbone:
            learning_rate = settings.new_lr
        weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((learning_rate, weight_decay), []).append(parameter)
    return [
        {"params": group, "lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), group in groups.items()
    ]


class Engine:
    """Steps a module that maps a batch to a loss, with AdamW on its trainable parameters.

    A module may leave the detached terms of its last loss in a new dictionary, ``loss_terms``.
    """

    rank = 0

    def __init__(
        self,
        module: nn.Module,
        settings: TrainSettings,
        groups_per_step: int = 1,
        precision: Precision = "fp32",
        device: torch.device | str = "cpu",
    ) -> None:
        self.device = torch.device(device)
        self.module = module.to(self.device)
        self.settings = settings
        self.groups_per_step = groups_per_step
        self.precision = precision
        self.parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        parameter_groups = _build_parameter_groups(self.parameters, settings)
        self._base_learning_rates = [group["lr"] for group in parameter_groups]
        self.optimizer = torch.optim.AdamW(parameter_groups, fused=True)
        # Of the last step, on the device: each group's loss with its terms, and the L2 norm of the
        # gradient before clipping. Only a step with ``measures_gradient`` sets the norm.
        self.group_losses: list[dict[str, Tensor]] = []
        self.gradient_norm = torch.zeros(())
        self._scaler = torch.amp.GradScaler(
            self.device.type, 2.0**INITIAL_SCALE_POWER, enabled=precision == "fp16"
        )

    def forward(self, batch: Batch) -> Any:
        with torch.autocast(self.device.type, DTYPES[self.precision], self.precision != "fp32"):
            return self.module(batch)

    def step(
        self,
        batches: Iterable[Batch],
        learning_rate_factor: float = 1.0,
        loss_weight: float = 1.0,
        measures_gradient: bool = False,
    ) -> Tensor:
        """Accumulate over ``groups_per_step`` batches and update. The loss stays on the device."""
        for group, learning_rate in zip(
            self.optimizer.param_groups, self._base_learning_rates, strict=True
        ):
            group["lr"] = learning_rate * learning_rate_factor
        loss_sum = torch.zeros((), device=self.device)
        self.group_losses = []
        for index, batch in enumerate(batches, start=1):
            loss = self.forward(batch)
            loss_terms = getattr(self.module, "loss_terms", {})
            self.group_losses.append({"loss": loss.detach(), **loss_terms})
            is_last_group = index == self.groups_per_step
            self._backward(loss * loss_weight, is_last_group, measures_gradient and is_last_group)
            loss_sum += loss.detach()
        return loss_sum / self.groups_per_step

    def gather_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The unsharded trainable weights in float32. All workers must iterate together."""
        for name, parameter in self.parameters.items():
            yield name, self._get_tensor(parameter, None)

    def get_running_statistics(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that training changes. All workers hold the same values."""
        for name, layer in self.module.named_modules():
            if getattr(layer, "updates_running_statistics", False):
                yield from layer.named_buffers(name)

    def gather_optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """AdamW's unsharded state, which loads on any number of workers."""
        yield "step", next(iter(self.optimizer.state.values()))["step"]
        for name, parameter in self.parameters.items():
            for moment in _MOMENTS:
                yield f"{moment}/{name}", self._get_tensor(parameter, moment)

    def restore_state(self, weights: Batch, optimizer_state: Batch, any_batch: Batch) -> None:
        # AdamW and ZeRO allocate optimizer state in the first step, so run one with a learning
        # rate of 0.
        self.step([any_batch] * self.groups_per_step, learning_rate_factor=0, loss_weight=0)
        for name, parameter in self.parameters.items():
            self._set_tensor(parameter, None, weights[name].to(self.device))
            for moment in _MOMENTS:
                self._set_tensor(
                    parameter, moment, optimizer_state[f"{moment}/{name}"].to(self.device)
                )
        for state in self.optimizer.state.values():
            state["step"].copy_(optimizer_state["step"])
        for name, buffer in self.get_running_statistics():
            buffer.copy_(weights[name])

    def _backward(self, loss: Tensor, is_last_group: bool, measures_gradient: bool) -> None:
        self._scaler.scale(loss / self.groups_per_step).backward()
        if measures_gradient:
            self.gradient_norm = self._compute_gradient_norm()
        if is_last_group:
            if self.settings.max_grad_norm:
                self._scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm)
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self.optimizer.zero_grad()

    def _compute_gradient_norm(self) -> Tensor:
        """Of unsharded gradients, between the backward pass and the update."""
        parameters = self.parameters.values()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        scaled_norm = nn.utils.get_total_norm(gradients)
        # GradScaler.get_scale() would wait for the device.
        loss_scale = self._scaler.scale(torch.ones_like(scaled_norm))
        return scaled_norm / loss_scale

    def _get_tensor(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        return self.optimizer.state[parameter][moment] if moment else parameter.detach()

    def _set_tensor(self, parameter: nn.Parameter, moment: str | None, value: Tensor) -> None:
        self._get_tensor(parameter, moment).copy_(value)
