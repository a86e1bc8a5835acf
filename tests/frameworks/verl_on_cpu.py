"""A platform for verl that has no accelerator. VERL_USE_EXTERNAL_MODULES names this module."""

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", torch.cpu

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


torch.cpu.empty_cache = lambda: None
for name in "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved":
    setattr(torch.cpu, name, lambda: 0)
# FSDP1 refuses to broadcast weights that are on a CPU, though Gloo can.
_init_utils._check_module_states_for_sync_module_states = lambda states: None
# verl would ask for "cpu:gloo,cpu:gloo", which PyTorch refuses.
stock_init = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, *args, **kw: stock_init("gloo", *args, **kw)
set_platform(Cpu())
