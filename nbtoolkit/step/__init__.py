"""The forward and backward pass over one optimiser step's rows, in plain PyTorch.

Rows go in, and the log-probability of each scored token comes out. Start reading at `stepper`.

    options                       which optimisations apply to a model on a device; it imports no torch
    stepper                       installs them on the model, and runs micro-batches through it
    batches                       rows to padded or packed micro-batches
    attention, tiled_attention    attention within each row of a packed micro-batch
    layers, linears, gated_mlp    faster forwards for the parts of a decoder layer
    head                          log-probabilities without holding all the logits
    scoring, decoding             losses without a gradient, and generation
    label_tree, continuations     the probabilities of labels, by a search over their tokens
    cpu, randomness, parallel     threads and heap, seeding, and several processes
    verifying, trial_child        checks of the fast step against the stock one, and of a device's kernels
"""
