"""A scripted library under NVIDIA's real Python bindings."""

import ctypes

import pynvml

UUIDS = ["GPU-aaaa-0", "GPU-bbbb-1", "GPU-bbcc-2"]


class Library:
    """Answers like libnvidia-ml: it fills the caller's buffers and returns a status."""

    def __init__(self):
        self.millijoules, self.reasons, self.users, self.samples = 7000, 0x1, 0, 0
        self.power_limit, self.errors = 400_000, {}

    def install(self, replace):
        replace(pynvml, "_LoadNvmlLibrary", lambda: None)
        replace(pynvml, "_nvmlGetFunctionPointer", self.function)

    def function(self, name):
        def call(*args):
            if name in self.errors:
                return self.errors[name]
            return self.answer(name, *(getattr(arg, "_obj", arg) for arg in args)) or pynvml.NVML_SUCCESS

        return call

    def answer(self, name, *args):
        out = args[-1] if args else None
        match name.removeprefix("nvml").removeprefix("DeviceGet").removesuffix("_v2"):
            case "InitWithFlags":
                self.users += 1
            case "Shutdown":
                self.users -= 1
            case "Count":
                out.value = len(UUIDS)
            case "HandleByIndex":
                ctypes.c_void_p.from_buffer(out).value = args[0].value + 1
            case "UUID":
                args[1].value = UUIDS[ctypes.cast(args[0], ctypes.c_void_p).value - 1].encode()
            case "UtilizationRates":
                out.gpu, out.memory = 90, 11
            case "MemoryInfo":
                out.used, out.total = 20, 80
            case "PowerUsage":
                out.value = 350_500
            case "PowerManagementDefaultLimit":
                out.value = 400_000
            case "EnforcedPowerLimit":
                out.value = self.power_limit
            case "TotalEnergyConsumption":
                out.value = self.millijoules
            case "Temperature":
                out.value = 61
            case "TemperatureV":
                out.temperature = 61
            case "CurrentClocksThrottleReasons" | "CurrentClocksEventReasons":
                out.value = self.reasons
            case "GpmQueryDeviceSupport":
                out.isSupportedDevice = 1
            case "GpmSampleAlloc":
                self.samples += 1
            case "GpmSampleFree":
                self.samples -= 1
            case "GpmMetricsGet":
                assert out.metrics[0].metricId == pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
                out.metrics[0].value = 42.5
            case "ClockInfo":
                out.value = 1600
            case "MaxClockInfo":
                out.value = 2000
            case other:
                assert other == "GpmSampleGet"
