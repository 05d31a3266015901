"""Recognising the errors of torch, its drivers and the libraries, and passing them on with their cause and fix.

An explanation is a `Finding`, which is also what the doctor reports, so the fixes that both give are worded here. The
table of known errors comes last.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import Alternatives, Message, Part, in_code, joined, setting
from nbtoolkit.hardware import builds
from nbtoolkit.hardware.machine import Machine

_GPU_MEMORY = (
    r"\b(cuda|hip|mps|xpu|gpu|triton)\b.{0,40}out of memory|out of memory.{0,20}tried to allocate|OutOfMemoryError"
    r"|(blas|dnn|sparse|solver)(lt)?_status_alloc(ation)?_failed|(hip|cuda)Error(OutOfMemory|MemoryAllocation)"
    r"|rocblas_status_memory_error|miopenStatusAllocFailed|CUDA_ERROR_OUT_OF_MEMORY|OUT_OF_DEVICE_MEMORY"
    r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES|(UR_RESULT|PI)_ERROR_OUT_OF_RESOURCES|invalid buffer size: [\d.]+ [GM]i?B"
    r"|kIOGPUCommandBufferCallbackErrorOutOfMemory|out of memory at line \d+ in file"
    r"|would exceed allowed memory|out of device memory|can ?not allocate memory block|NVML_SUCCESS == .{0,80}Allocator"
)
_HOST_MEMORY = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|\b(Arrow|_?Array)?MemoryError\b|cannot allocate memory"
    r"|bad_alloc|bad allocation|OUT_OF_HOST_MEMORY|unable to allocate [\d.]+ [KMGT]iB|paging file is too small"
    r"|OOMKilled|\boom[-_]kill|out of memory: kill|using all available RAM"
)
_OUT_OF_MEMORY = f"{_GPU_MEMORY}|{_HOST_MEMORY}"

_DOCTOR = "nbtoolkit doctor"
GRANT_ACCESS = (
    'sudo usermod -aG render,video "$USER"\n'
    "# then log out and in again; a container needs --device /dev/kfd --device /dev/dri --group-add video"
)
ENLARGE_SHM = (
    "sudo mount -o remount,size=8G /dev/shm\n"
    "# a container needs --shm-size=8g instead, and a pod an emptyDir with medium: Memory at /dev/shm"
)
# Without --no-deps, pip would reinstall torch too, from the default index.
INSTALL_BITSANDBYTES = 'pip install --force-reinstall --no-deps "bitsandbytes>=0.50"'
# A new kernel gets its variables and its groups from the Jupyter server, and not from the shell.
_CHANGES_THE_SERVER = re.compile(r"^(export|unset|sudo usermod) ", re.MULTILINE)
_ONLY_SETS_A_VARIABLE = re.compile(r"export (\w+=[\w.,:]+)\n# in the shell that starts Jupyter(\n#.*)*")
_INDENT = "    "

Severity = Literal["ok", "warning", "error"]


class UserCodeError(ToolkitError):
    """The user's own function has failed. Whatever its error says, training with less memory would not mend it."""


@dataclass(frozen=True, repr=False)
class Finding:
    """One thing that the doctor or `explain` has to say, and what to do about it."""

    severity: Severity
    message: str
    fix: str = ""
    """For pasting: its lines are commands or code, and the explanations among them are comments."""
    restart: bool | None = False
    """Whether the fix takes effect only in a new kernel. None where that depends on other findings' fixes."""

    def text(self) -> str:
        """The message with the fix below it. Unlike `str(finding)`, it keeps the settings that the fix names."""
        if not self.fix:
            return self.message
        return Message(self.message, f"\n{_INDENT}", _indented(self.fix), f"\n{self._after_the_fix()}".rstrip())

    def html(self) -> markup.Html:
        if not self.fix:
            return markup.notice(self.severity, self.message)
        return markup.notice(self.severity, self.message, markup.code(self.fix), markup.muted(self._after_the_fix()))

    _repr_html_ = html

    def __str__(self) -> str:
        return str(self.text())

    def __repr__(self) -> str:
        return f"[{self.severity}] {self}"

    def _after_the_fix(self) -> str:
        if not self.restart:
            return "" if self.restart is None else "The kernel need not restart."
        if _CHANGES_THE_SERVER.search(self.fix):
            advice = "Then stop Jupyter itself, and start it again from that shell."
            if variable := _ONLY_SETS_A_VARIABLE.fullmatch(self.fix):
                advice += f" Or, without a shell: restart the kernel, and run %env {variable[1]} before anything else."
            return advice
        return "Then restart the kernel."


# Recognising errors


def explain(exception_or_text: BaseException | str) -> Finding | None:
    """The cause and the fix of an error from torch, transformers, peft, trl, bitsandbytes or a driver.

    exception_or_text: the exception, whose causes are looked at too, or the text of a traceback or a log.

    >>> nbt.explain("HIP error: invalid device function")  # None for an error that it does not know
    """
    for text in _texts_of(exception_or_text):
        for pattern, finding in _KINDS.items():
            if re.search(pattern, text, re.IGNORECASE):
                return finding
    return None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn an error that `explain` knows into a ToolkitError, with the original as its cause."""
    try:
        yield
    except ToolkitError:
        raise
    except Exception as error:
        finding = explain(error)
        if finding is None:
            raise
        raise ToolkitError(finding.text() + f"\nThe error was {_last_line(error):.400}") from error


def is_out_of_memory(exception: BaseException) -> bool:
    """Whether a library ran out of memory, so that trying again with less may help."""
    if not isinstance(exception, Exception):
        return False  # An interrupt that arrives while a shortage is being handled is still an interrupt.
    for error in _with_causes(exception, stop_at=(UserCodeError,)):
        # Our own errors quote the user's rows and errors, which may say anything. So only their causes count.
        if not isinstance(error, ToolkitError) and re.search(_OUT_OF_MEMORY, _last_line(error), re.IGNORECASE):
            return True
    return False


def _texts_of(problem: object) -> Iterator[str]:
    """The texts to search, each on one line: those of an error and its causes, or a log as it is."""
    if isinstance(problem, BaseException):
        yield from map(_last_line, _with_causes(problem))
    elif isinstance(problem, bytes):
        yield _on_one_line(problem.decode(errors="replace"))
    else:
        yield _on_one_line(str(problem))


def _with_causes(first: BaseException, *, stop_at: tuple[type[BaseException], ...] = ()) -> Iterator[BaseException]:
    """An error and then its causes, without those of the types `stop_at` and whatever is behind them."""
    queue = [first]  # It grows while it is read, and takes no error twice, so a circle of causes ends.
    for error in queue:
        if isinstance(error, stop_at):
            continue
        yield error
        context = None if error.__suppress_context__ else error.__context__
        cause = error.__cause__ or context
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        queue += [other for other in (cause, *members) if other is not None and other not in queue]


def _last_line(error: BaseException) -> str:
    """An error as the last line of its traceback gives it."""
    return _on_one_line(f"{type(error).__name__}: {error}")


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


# Wording fixes


def needs_restart(message: str, fix: str) -> Finding:
    """An error whose fix takes effect only in a new kernel."""
    return Finding("error", message, fix, restart=True)


def _no_restart(message: str, fix: str) -> Finding:
    """An error whose fix works in the running kernel."""
    return Finding("error", message, fix)


def change_recipe(*assignments: str) -> Message:
    """The fix that sets Recipe fields, each given as in code: 'dtype="fp16"'."""
    as_code = f"recipe = recipe.replace({', '.join(assignments)})"
    as_advice = joined(", and ", [setting(assignment, verb="set") for assignment in assignments])
    return in_code(as_code, otherwise=as_advice)


def set_variable(name: str, value: str) -> str:
    """The fix that sets an environment variable."""
    return f"export {name}={shlex.quote(value)}\n# in the shell that starts Jupyter"


def unset_variable(name: str) -> str:
    """The fix that removes an environment variable."""
    return f"unset {name}\n# in the shell that starts Jupyter, and remove it from that shell's profile"


def install_torch(machine: Machine, build: str) -> str:
    """The fix that replaces torch with a build from PyTorch's index, such as "cu126"."""
    # These two are compiled against one torch, and a stale torchvision stops transformers from importing.
    companions = [name for name in ("torchvision", "torchaudio") if machine.packages.get(name)]
    packages = " ".join([builds.requirement(build), *companions])
    return f"pip install --force-reinstall {packages} --index-url {builds.INDEX}/{build}"


def _indented(part: Part) -> Part:
    """Indent every line of a message but the first, and keep its settings."""
    if isinstance(part, Message):
        return Message(*map(_indented, part.parts))
    if isinstance(part, Alternatives):
        return replace(part, offered=Message(_indented(part.offered)), otherwise=Message(_indented(part.otherwise)))
    if isinstance(part, str):
        return part.replace("\n", f"\n{_INDENT}")
    return part


# The known errors


_USE_LESS_MEMORY = (
    change_recipe("micro_batch_tokens=512", "gradient_checkpointing=True", 'quantization="nf4"')
    + "\n# "
    + in_code(
        "model.unload() frees an earlier model; closing other notebooks frees theirs",
        otherwise="closing other notebooks frees their memory",
    )
)

# Each kind of error: a pattern that gathers its wordings in all backends and versions, and its explanation.
# The first that matches decides.
_KINDS = {
    _GPU_MEMORY: _no_restart(
        "The GPU ran out of memory: the job is too big, or an earlier model is still loaded.", _USE_LESS_MEMORY
    ),
    _HOST_MEMORY: _no_restart("The computer or container ran out of memory (RAM).", _USE_LESS_MEMORY),
    r"LLVM ERROR.{0,80}bf16|fdot2\.bf16": needs_restart(
        "A bf16 kernel was compiled for an AMD card without native bf16, such as RDNA 2.",
        change_recipe('dtype="fp16"'),
    ),
    r"flash.?att\w* ?2? only supports? (ampere|.{0,30}GPUs)|flash.?att\w*.{0,40}only supports? (fp16|torch.float16)"
    r"|flash.?att\w* ?[23]?.{0,30}(toggled on|not available|not installed|at most 256)|No module named 'flash_attn"
    r"|flash_attn\w*.{0,120}undefined symbol|does not support flash attention"
    r"|not found.{0,30}: flash_attn": _no_restart(
        "flash-attn is missing, was built for another torch, or does not support this card, dtype or model.",
        change_recipe('attention="sdpa"'),
    ),
    r"no available kernel\. aborting|no viable backend for scaled_dot|does not support an attention implementation"
    r"|attention on .{0,30}GPU is still experimental|cutlassF: no kernel found"
    r"|Accelerated SDPA only supports": _no_restart(
        "SDPA has no fused kernel for this card, dtype or model.", change_recipe('attention="eager"')
    ),
    r"libbitsandbytes|bitsandbytes.{0,80}(without GPU support|not compiled|native library|is required|binary not found)"
    r"|CUDA setup failed|(requires|using) .{0,50}bitsandbytes|No module named .{1,2}bitsandbytes"
    r"|CPU-only version of bits"
    r"|metadata was found for bitsandbytes|(CUDA|ROCm) binary not found|cublasLt (ran into an|encountered) error"
    r"|at line \d+ in file \S*(ops|pythonInterface)\.(cu|hip|cpp)|no attribute 'c(quantize|dequantize|get_col)"
    r"|undefined symbol: c(quantize|dequantize|get_col|adam|igemm)|str2optimizer|No module named 'triton\.ops'"
    r"|not available for bitsandbytes|latest version of bitsandbytes|module 'bitsandbytes\S*' has no attribute"
    r"|'(MatmulLtState|Int8Params|Params4bit)' object has no attribute|GPU is needed for quantization": needs_restart(
        "bitsandbytes is missing, too old, or has no binary for this torch build and card. Only quantization needs it.",
        f"{INSTALL_BITSANDBYTES}\n# or do without it: " + setting('quantization="none"'),
    ),
    r"invalid device function|hipError(NoBinaryForGpu|InvalidDeviceFunction|InvalidImage)|TensileLibrary"
    r"|HSA_STATUS_ERROR_INVALID_ISA|hipErrorSharedObjectInitFailed|shared object initialization failed"
    r"|HIP error: ((no|device) kernel image|the operation cannot be performed in the present)": needs_restart(
        "This torch build has no code for the card, or on AMD the integrated GPU was taken instead.",
        f"{_DOCTOR}\n# prints the build, HSA_OVERRIDE_GFX_VERSION or HIP_VISIBLE_DEVICES that this machine needs",
    ),
    r"no kernel image is available|NoKernelImageForDevice|not compatible with the current PyTorch|STATUS_ARCH_MISMATCH"
    r"|device kernel image is invalid|does not include kernels for this GPU|no longer supports this GPU": needs_restart(
        "This torch build has no code for the card's architecture.",
        f"{_DOCTOR}\n# prints the install command of a build that has it (cu126 for cards up to the V100)",
    ),
    r"hipblaslt on an? unsupported arch|HIPBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE)": needs_restart(
        "hipBLASLt does not support this card.", set_variable("TORCH_BLAS_PREFER_HIPBLASLT", "0")
    ),
    r"not (compiled|linked) with (support for )?(cuda|xpu|mps|rocm|hip)|no attribute '_cuda_setDevice'": needs_restart(
        "This is a CPU build of torch, or one for another make of GPU.",
        f"{_DOCTOR}\n# prints the install command of the right build",
    ),
    r"/dev/(kfd|dri)\S*.{0,40}(permission denied|not permitted)|permission denied.{0,10}/dev/(kfd|dri)"
    r"|unable to open /dev/kfd(?!.{0,20}no such file)|not member of .(render|video). group": needs_restart(
        "This user may not open the GPU's device nodes, /dev/kfd and /dev/dri.", GRANT_ACCESS
    ),
    r"driver on your system is too old|driver version is insufficient|driver/library version mismatch"
    r"|InsufficientDriver|unsupported display driver|forward compatibility was attempted"
    r"|compiled with an unsupported toolchain": needs_restart(
        "The NVIDIA driver is older than this torch build needs, or was updated without a reboot.",
        f"{_DOCTOR}\n# prints a build that suits the driver; after a driver update, reboot",
    ),
    r"found no NVIDIA driver|no (cuda|hip|xpu) (gpus|devices) are available|no (cuda|rocm)-capable device"
    r"|hipErrorNoDevice|ROCk module is NOT loaded|/dev/kfd.{0,20}no such file|Tensile host: No devices found"
    r"|communicate with the NVIDIA driver|unexpected error from (cuda|hip)GetDeviceCount"
    r"|CUDA unknown error|CUDA driver initialization failed|but torch.cuda.is_available\(\) is False": needs_restart(
        "torch sees no GPU: the driver is missing, a mask hides the card, or the build is for another make.", _DOCTOR
    ),
    r"invalid device ordinal|invalid device id|hipErrorInvalidDevice\b"
    r"|HIP_VISIBLE_DEVICES contains more devices": _no_restart(
        "There is no GPU with that index. A mask such as CUDA_VISIBLE_DEVICES numbers the visible ones from 0.",
        change_recipe('device="auto"'),
    ),
    r"busy or unavailable": _no_restart(
        "Another process has this GPU to itself.", "nvidia-smi\n# lists the process; end it or choose another device"
    ),
    r"attempting to unscale FP16 gradients|_amp_foreach_non_finite_check_and_unscale\w*. not implemented": _no_restart(
        "Loss scaling needs the trainable weights in fp32, but they are in fp16 or bf16.",
        "for weight in model.parameters():\n    if weight.requires_grad:\n        weight.data = weight.data.float()",
    ),
    r"(doesn't|does not) support (bf16|bfloat16)|(bfloat16|bf16) is (not|only) supported"
    r"|unsupported ScalarType BFloat16|convert BFloat16 to the MPS backend|CUBLAS_STATUS_NOT_SUPPORTED.{0,200}16BF"
    r"|feature '\.?bf16' requires|not implemented for '(BFloat16|Half)'"
    r"|(bf16|fp16) mixed precision.{0,40}(requires|only)"
    r"|tf32.{0,3} requires ampere": _no_restart(
        "This device does not support the dtype that was asked for. trl asks for bf16 unless it is told otherwise.",
        change_recipe('dtype="auto"')
        + "\n# gives fp16 on cards without bf16, and fp32 on such CPUs"
        + in_code("; in trl, set both bf16 and fp16"),
    ),
    r"expected all tensors to be on the same device|placeholder storage has not been allocated on MPS"
    r"|must have its parameters and buffers on device|can't train a model that has been loaded .{0,60}device"
    r"|tensors need to be on the same GPU|input type \(torch\.\w+\) and weight type \(torch\.cuda"
    r"|input type \(torch\.cuda\S+ and weight type \(torch\.\w+\)": _no_restart(
        "The model and its inputs are on different devices, or several GPUs were used where one was meant.",
        "inputs = inputs.to(model.device)\n# or show torch one GPU only: CUDA_VISIBLE_DEVICES=0, HIP_VISIBLE_DEVICES=0",
    ),
    r"(to|must|should) have the same dtype|expected scalar type \w+ but found|expected dtype \S+ (for .{0,12})?but got"
    r"|input type \(.{0,40}\) and (weight|bias) type|dtypes? (must )?match|same element type|mixed dtype"
    r"|found dtype \w+ but expected|match query('s)? dtype": _no_restart(
        "Tensors of two dtypes met, as when fp32 adapters or norms run with 16-bit weights outside autocast.",
        "# nbt.generate does this for you\n"
        "with torch.autocast(model.device.type, dtype=torch.bfloat16):  # or float16\n"
        "    output = model.generate(**inputs)",
    ),
    r"probability tensor contains either|loss scale.{0,30}minimum|to type \w+::Half without overflow": _no_restart(
        "The model's output is NaN or infinite: fp16 overflowed, or training diverged.",
        change_recipe('dtype="fp32"', "learning_rate=1e-4") + "  # or bf16, where it is native",
    ),
    r"modules are dispatched on the CPU or the disk|offload the whole model to the disk|need an .offload_dir"
    r"|modules offloaded to cpu or disk|cannot copy out of meta tensor|on device meta - expected device"
    r"|on device meta is not on the expected device|cannot be called on meta tensors"
    r"|is on the meta device, we need a|with arguments from the 'Meta' backend|two different devices.{0,20}\bmeta\b"
    r"|is not on the expected device meta": _no_restart(
        "The model did not fit in the GPU's memory, so some of its weights were left on the CPU, on disk or unloaded.",
        change_recipe('quantization="nf4"', "offload=True"),
    ),
    r"not supported for .[48]-bit. (or|bits)|cannot cast a bitsandbytes model|quantization state not initialized"
    r"|quantization only supports 16/32-bit floats"
    r"|cannot be multiplied \(\d+x\d+ and (1x\d{5,}|\d{5,}x1)\)": _no_restart(
        "Quantized weights were moved, cast or used as a plain matrix, which their packed form does not allow.",
        "model = nbt.quantize(nbt.load(recipe))  # choose device and dtype in the recipe, and call no .to() or .half()",
    ),
    r"cannot merge LoRA layers when the model is (loaded in|\w+ quantized)": _no_restart(
        "An adapter cannot be merged into quantized weights.",
        'nbt.export(model, "merged", format="merged")  # merges it into dequantized weights',
    ),
    r"device-side assert|srcIndex < srcSelectDimSize|index out of range in self": needs_restart(
        "An index is out of range: usually a token beyond the model's vocabulary, or a row beyond its longest length.",
        in_code(
            "model.resize_token_embeddings(len(tokenizer))  # after adding tokens; otherwise lower max_length",
            otherwise="Lower " + setting("max_length") + ", or choose another model.",
        ),
    ),
    r"memory access fault by GPU|illegal memory access|HSA_STATUS_ERROR_(MEMORY|EXCEPTION)|GPU hang"
    r"|illegal instruction was|error: misaligned address|launch timed out|uncorrectable ECC error"
    r"|unspecified launch failure|_ERROR_DEVICE_LOST|hipError(IllegalAddress|LaunchFailure)": needs_restart(
        "A kernel crashed on the GPU. On AMD, a wrong HSA_OVERRIDE_GFX_VERSION or an old driver is the usual cause.",
        _DOCTOR,
    ),
    r"((cu|hip|roc)blas|cudnn)_status_(not_initialized|internal_error|execution_failed)"
    r"|unable to find an engine to execute": needs_restart(
        "The GPU's matrix library failed: memory is nearly full, or the build does not match the card.", _DOCTOR
    ),
    r"miopenStatusInternalError|MIOpen.{0,80}(unwritable|database|sqlite)": needs_restart(
        "MIOpen failed, most often because its cache is on a shared or read-only file system.",
        'export MIOPEN_USER_DB_PATH="/tmp/miopen-$USER" MIOPEN_CUSTOM_CACHE_DIR="/tmp/miopen-$USER"',
    ),
    r"failed to find C compiler|Python\.h: No such file|working triton installation|No module named 'triton'"
    r"|cuda_utils\S*\.so.{0,600}non-zero exit status|out of resource: shared memory": needs_restart(
        "Triton cannot build a kernel: it or a C compiler or Python's headers are missing, or the card is too small.",
        "sudo apt install gcc python3-dev\n# or do without Triton: " + change_recipe("fast=False"),
    ),
    r"re-initialize (CUDA|XPU) in forked": _no_restart(
        "A process was forked after this one had started the GPU.",
        'nbt.launch(recipe, "data.jsonl")  # starts fresh processes; in your own code, use the "spawn" start method',
    ),
    r"\b[NR]CCL (error|WARN)|nccl(System|Internal|Remote|Unhandled\w+)Error|ncclInvalidUsage"
    r"|collective operation timeout": _no_restart(
        "The GPUs' processes cannot talk to one another: one has died, two share a card, or their link is blocked.",
        "export NCCL_DEBUG=INFO NCCL_P2P_DISABLE=1\n# the first logs the cause; start at most one process for each GPU",
    ),
    r"not (currently )?(implemented|supported) (for|on) the MPS": needs_restart(
        "torch lacks this operation on Apple GPUs.", set_variable("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    ),
    r"insufficient shared memory|out of shared memory"
    r"|unable to (write to file|allocate shared memory).{0,20}(torch_|shm)"
    r"|shared memory segment|killed by signal: bus error": needs_restart(
        "/dev/shm is too small for the processes to exchange data.", ENLARGE_SHM
    ),
    r"no space left on device|disk quota exceeded|not enough (free )?disk space": _no_restart(
        "The disk is full.", "hf cache ls\n# lists downloaded models; hf cache rm removes one, HF_HOME moves them all"
    ),
    r"incompatible version of torchao": needs_restart(
        "An old torchao, such as Colab's, stops peft. Nothing here needs it.", "pip uninstall -y torchao"
    ),
    r"operator torchvision::\w+ does not exist|libtorchaudio"
    r"|torch(vision|audio) were compiled with different": needs_restart(
        "torchvision or torchaudio was built for another torch. Nothing here needs them.",
        "pip uninstall -y torchvision torchaudio",
    ),
    r"(numpy.dtype|pyarrow\S+) size changed|compiled using NumPy 1|cannot import name .{0,60} from "
    r"'(transformers|peft|trl|accelerate|huggingface_hub)"
    r"|(Trainer|TrainingArguments|(SFT|Lora)Config|Accelerator)\S* got an unexpected keyword"
    r"|Transformers does not recognize this architecture": needs_restart(
        "Package versions do not match, or a package was upgraded while this kernel had it loaded.",
        "pip install --upgrade transformers peft trl accelerate datasets",
    ),
    r"lib(cu|nccl|rccl|nv|amdhip|hip|roc|MIOpen|hsa|torch|c10)\S*: "
    r"(cannot open shared|undefined symbol)": needs_restart(
        "A GPU library is missing or of another version: a package was built for another CUDA or ROCm than torch.",
        f"{_DOCTOR}\n# also try without LD_LIBRARY_PATH, which can put the system's libraries before torch's",
    ),
    r"KeyError: .{0,2}(U8|I8)\b|can ?not map tensor .{0,120}(absmax|quant_map|SCB)"
    r"|quant method .{0,40}bitsandbytes": _no_restart(
        "The GGUF converter was given 4-bit or 8-bit bitsandbytes weights, which it cannot read.",
        'nbt.export(model, "model.gguf")  # merges the adapter into dequantized weights first',
    ),
    r"only Tensors of floating point( and complex)? dtype can require grad": _no_restart(
        "Quantized weights were made trainable; only an adapter on top of them can be.",
        "model = peft.get_peft_model(model, peft.LoraConfig(target_modules='all-linear'))",
    ),
    r"cannot perform fine-tuning on purely quantized|does not require grad and does not have a grad_fn"
    r"|no inf checks were recorded|none of the inputs have requires_grad=True": _no_restart(
        "Nothing in the model is trainable: no adapter is active, or checkpointing cut the gradient off.",
        "model.enable_input_require_grads()  # and load an adapter with is_trainable=True",
    ),
    r"does not have a padding token": _no_restart(
        "The tokenizer has no padding token, which a batch of uneven rows needs.",
        "tokenizer.pad_token = tokenizer.eos_token  # nbtoolkit's own functions need none",
    ),
    r"chat_template is not set": _no_restart(
        "The tokenizer has no chat template, as is usual for a base model.",
        "tokenizer = nbt.load(recipe).tokenizer  # has a simple template; or choose the model's instruct variant",
    ),
    r"state_dict for Peft\w+: size mismatch": _no_restart(
        "The adapter was trained on another base model, or with another rank or vocabulary.",
        "model = nbt.load_run(run.directory)  # loads an adapter with the base model that it was trained on",
    ),
    r"target modules? .{0,200}not found in the base model|please specify .target_modules": _no_restart(
        "The model has no layers of the names given to LoRA.", change_recipe('lora_targets="all-linear"')
    ),
}
