"""The rows for the accelerator, the backends, the test helpers and the DeepSpeed bridge."""

ROWS = {
    "opdeck.accelerator._abstract.Accelerator": "opdeck.accelerator:Accelerator",
    "opdeck.accelerator._distributed.init_distributed": "opdeck:init_distributed",
    "opdeck.accelerator._errors.BackendUnavailableError": (
        "opdeck.accelerator:BackendUnavailableError"
    ),
    "opdeck.accelerator._errors.UnsupportedError": "opdeck.accelerator:UnsupportedError",
    "opdeck.accelerator._selection.BackendStatus": "opdeck.accelerator:BackendStatus",
    "opdeck.accelerator._selection.backend_report": "opdeck.accelerator:backend_report",
    "opdeck.accelerator._selection.get_accelerator": "opdeck:get_accelerator",
    "opdeck.accelerator._selection.set_accelerator": "opdeck:set_accelerator",
    "opdeck.accelerator._tensor_type.DeviceTensorType": "opdeck.accelerator:DeviceTensorType",
    "opdeck.accelerator._torch_device.TorchAccelerator": "opdeck.accelerator:TorchAccelerator",
    "opdeck.backends._single_queue.HostEvent": "opdeck.backends.cpu:HostEvent",
    "opdeck.backends.sim._errors.StreamRaceError": "opdeck.backends.sim:StreamRaceError",
    "opdeck.integrations.deepspeed._install.UnsupportedVersionError": (
        "opdeck.integrations.deepspeed:UnsupportedVersionError"
    ),
    "opdeck.testing._ranks.RankError": "opdeck.testing:RankError",
}
