"""The arithmetic of the simulated devices: each operation runs its CPU kernel on the device's memory."""

import collections
import functools
import warnings

import torch

from tests.simulated_cuda import fused

aten = torch.ops.aten
generators = (torch.Generator(), torch.Generator())
sdpa_calls = collections.Counter()
"""By the backend that served them: "flash", "efficient" or "math"."""

# These change a tensor's storage or description, which a view on the host could not pass back.
_NOT_WRAPPED = ("set_", "view_as_real", "view_as_complex", "is_set_to")
# These need a kernel here although they have none for the CPU alone.
_ALSO_WRAPPED = ("copy_", "native_layer_norm", "convolution", "convolution_backward")
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm_")
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "bitsandbytes")}


def register(card):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    own = {"native_dropout": _dropout, "_softmax": _softmax, "_softmax_backward_data": _softmax_backward}
    own |= {"histc": _histc}
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, overload_name = full_name.split("::")
            name, _, overload = overload_name.partition(".")
            if namespace not in _libraries or has_kernel(full_name, "CUDA") or name in _NOT_WRAPPED:
                continue
            if has_kernel(full_name, "CPU") or namespace == "bitsandbytes" or name in _ALSO_WRAPPED:
                operation = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
                kernel = own.get(overload_name) or functools.partial(_on_host, operation, name)
                _libraries[namespace].impl(overload_name, kernel, "CUDA")
        for name, kernel in fused.kernels_for(card).items():
            _libraries["aten"].impl(name, functools.partial(_on_host, kernel, name), "CUDA")
        _libraries["aten"].impl("addmm.dtype_out", _addmm_into_fp32, "CUDA")
        _libraries["aten"].impl("scaled_dot_product_attention", functools.partial(_sdpa, card), "AutogradCUDA")


def _on_host(operation, name, /, *args, **kwargs):
    """Run the CPU kernel on views of the arguments, and copy what it makes to their device."""
    host_view = torch.ops.simulated_cuda.host_view.default
    device, views = _device_of(name, args, kwargs), {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        if value.is_conj():
            return host_view(value.conj()).conj()
        view = host_view(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        views[id(view)] = view, value
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in views:
            target = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        elif (target := views[id(value)][1]).shape != value.shape:  # An empty `out=` tensor that the kernel has sized.
            target.resize_(value.shape)
        else:
            return target
        host_view(target).copy_(value)
        return target

    args, kwargs = _mapped(to_host, args), {key: _mapped(to_host, value) for key, value in kwargs.items()}
    if name == "remainder" and not isinstance(args[1], torch.Tensor):  # A kernel in Python gets a scalar unwrapped.
        args = args[0], torch.tensor(args[1]), *args[2:]
    if _takes_generator(operation) and kwargs.get("generator") is None:
        kwargs["generator"] = generators[device.index]
    with torch._C._AutoDispatchBelowADInplaceOrView():
        is_half_product = name in _PRODUCTS and {x.dtype for x in args} in ({torch.float16}, {torch.bfloat16})
        result = _half_product(name, *args, **kwargs) if is_half_product else operation(*args, **kwargs)
        return _mapped(to_device, result)


def _mapped(function, value):
    """torch's own tree_map would take most of an operation's time."""
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


@functools.cache
def _takes_generator(operation):
    arguments = operation._schema.arguments if hasattr(operation, "_schema") else ()
    return any(argument.name == "generator" and argument.kwarg_only for argument in arguments)


def _device_of(name, args, kwargs):
    """As on CUDA, tensors of two devices meet only in a copy, and a CPU tensor only as a scalar or an index."""
    _mapped((values := []).append, (args, tuple(kwargs.values())))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    on_host = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    is_indexing = name in ("index", "_index_put_impl_") and args[0].is_cuda
    if name != "copy_" and (len(devices) > 1 or (on_host and not is_indexing)):
        places = ", ".join(str(tensor.device) for tensor in tensors)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {places}")
    return devices.pop() if devices else torch.empty(0, device=kwargs["device"]).device


def _half_product(name, *matrices, out=None, **options):
    """Summed in fp32 and rounded once, as on a GPU. A CPU without these dtypes would take far longer."""
    result = getattr(torch, name.rstrip("_"))(*(matrix.float() for matrix in matrices), **options)
    out = matrices[0] if name.endswith("_") else out
    return result.to(matrices[0].dtype) if out is None else out.resize_(result.shape).copy_(result)


def _addmm_into_fp32(total, left, right, out_dtype, *, out, **options):
    """Only CUDA adds a 16-bit product to an fp32 sum in one call."""
    return out.copy_(torch.addmm(total, left.to(out_dtype), right.to(out_dtype), **options))


def _histc(x, *args, **options):
    """Only CUDA's kernel counts integers."""
    return _on_host(aten.histc.default, "histc", x.float(), *args, **options).to(x.dtype)


def _dropout(x, rate, train):
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
    return x * kept / (1 - rate), kept


def _softmax(x, dim, half_to_float):
    """Only CUDA's kernel takes 16 bits in and gives fp32 out."""
    return _on_host(aten._softmax.default, "_softmax", x.float() if half_to_float else x, dim, False)


def _softmax_backward(grad, output, dim, input_dtype):
    return _on_host(aten._softmax_backward_data.default, "softmax", grad, output, dim, grad.dtype).to(input_dtype)


def _sdpa(card, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The CPU's fused kernel stands in for both of CUDA's. The math backend is torch's own, and quadratic in memory."""
    switches, is_ampere = torch.backends.cuda, card.capability >= (8, 0)
    usable = {
        "flash": switches.flash_sdp_enabled() and is_ampere and query.dtype != torch.float32 and attn_mask is None,
        "efficient": switches.mem_efficient_sdp_enabled()
        and query.shape[1] == key.shape[1]
        and (is_ampere or query.dtype != torch.bfloat16),
        "math": switches.math_sdp_enabled(),
    }
    backend = next((name for name in usable if usable[name]), None)
    if backend is None:
        raise RuntimeError("No available kernel. Aborting execution.")
    sdpa_calls[backend] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if backend == "math" or dropout_p:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
