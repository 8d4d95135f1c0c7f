"""The optimizer step under DeepSpeed ZeRO, in a process group that is already set up."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from cm2ray.training.engine import INITIAL_SCALE_POWER, Batch, Engine
from cm2ray.training.settings import Precision, TrainSettings

_MAX_BUCKET_SIZE = 50_000_000


def import_deepspeed(device: torch.device) -> Any:
    # DeepSpeed chooses its device when it is imported.
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    # On CPUs, DeepSpeed would spend minutes compiling an operator that training never calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class ZeroEngine(Engine):
    def __init__(
        self,
        module: nn.Module,
        settings: TrainSettings,
        groups_per_step: int = 1,
        precision: Precision = "fp32",
        device: torch.device | str = "cpu",
        zero: int = 0,
    ) -> None:
        super().__init__(module, settings, groups_per_step, precision, device)
        deepspeed = import_deepspeed(self.device)
        self.rank = dist.get_rank()
        self._zero_stage = zero
        self._deepspeed_utils = deepspeed.utils
        self._needs_relinking = zero in (1, 2)
        self._engine, *_ = deepspeed.initialize(
            model=module,
            optimizer=self.optimizer,
            config=self._build_config(),
            dist_init_required=False,
        )
        if not zero and precision == "fp16":
            self._engine.torch_autocast_z0_gradscaler = self._scaler
        if not zero and dist.get_world_size() == 1:
            # DeepSpeed would copy all gradients twice, to average them over a single worker.
            self._engine.enable_backward_allreduce = False

    def _build_config(self) -> dict[str, Any]:
        num_elements = sum(parameter.numel() for parameter in self.parameters.values())
        config: dict[str, Any] = {
            # Only DeepSpeed's throughput log would use the true number of rows.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.groups_per_step,
            "gradient_clipping": self.settings.max_grad_norm,
            # That log's timer would wait for the GPU twice in each step.
            "timers": {"throughput": {"enabled": False}},
            "zero_optimization": {
                "stage": self._zero_stage,
                "reduce_bucket_size": min(num_elements, _MAX_BUCKET_SIZE),
                "stage3_param_persistence_threshold": 0,
            },
        }
        if self.precision == "fp16" and self._zero_stage:
            # With autocast each worker would scale the loss by the overflows in its shard alone.
            config["fp16"] = {"enabled": True, "initial_scale_power": INITIAL_SCALE_POWER}
        elif self.precision != "fp32":
            config["torch_autocast"] = {
                "enabled": True,
                "dtype": {"bf16": "bfloat16", "fp16": "float16"}[self.precision],
                "lower_precision_safe_modules": [],
            }
        return config

    def forward(self, batch: Batch) -> Any:
        return self._engine(batch)

    def close(self) -> None:
        """Remove ZeRO's hooks, which would otherwise keep the stage in memory."""
        self._engine.destroy()

    def _backward(self, loss: Tensor, is_last_group: bool, measures_gradient: bool) -> None:
        self._engine.backward(loss)
        if measures_gradient and not self._zero_stage:
            # Without ZeRO, DeepSpeed computes the norm only when it clips.
            self.gradient_norm = self._compute_gradient_norm()
        self._engine.step()
        if measures_gradient and self._zero_stage:
            # This is a float after an overflow, and otherwise a tensor on the device.
            self.gradient_norm = torch.as_tensor(self._engine.get_global_grad_norm())
        if self._needs_relinking and self.optimizer.state:
            # ZeRO 1 and 2 map AdamW's state to the parameters when only the first parameter group
            # has state. Without relinking, the other groups' state could not be saved.
            self._engine.optimizer._relink_hp_params_optimizer_state()
            self._needs_relinking = False

    def _get_tensor(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        if not self._zero_stage:
            return super()._get_tensor(parameter, moment)
        if moment:
            return self._deepspeed_utils.safe_get_full_optimizer_state(parameter, moment)
        return self._deepspeed_utils.safe_get_full_fp32_param(parameter)

    def _set_tensor(self, parameter: nn.Parameter, moment: str | None, value: Tensor) -> None:
        if not self._zero_stage:
            super()._set_tensor(parameter, moment, value)
        elif self._zero_stage < 3 and moment:
            self._deepspeed_utils.safe_set_full_optimizer_state(parameter, value, moment)
        elif self._zero_stage < 3:
            # The forward pass reads a copy that is separate from the master weights.
            self._deepspeed_utils.safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)
        else:
            # DeepSpeed's setters for full tensors fail unless num_workers divides the size.
            num_workers = dist.get_world_size()
            padded = F.pad(value.flatten(), (0, -value.numel() % num_workers))
            shard = padded.chunk(num_workers)[self.rank]
            if moment:
                self._deepspeed_utils.safe_set_local_optimizer_state(parameter, shard, moment)
            else:
                self._deepspeed_utils.safe_set_local_fp32_param(parameter, shard)
                parameter.ds_tensor.data.copy_(shard)  # type: ignore[attr-defined]
