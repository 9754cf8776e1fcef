"""Things that people do with complex tensors, each as a training step in two forms.

    program = PROGRAMS[name](polar, small)
    results = program.written()  # As in plain PyTorch, but for the `polar` that it was given.
    results = program.ported()  # As docs/porting.md advises.

`polar` is called wherever one would write torch.polar, exp(1j * x) or complex(cos, sin). A step
changes nothing, so every call gives the same results: the loss, an output, and the gradients.
"""

from programs.embeddings import rope_attention, rotate_kge
from programs.held_out import phase_vocoder, qaoa_maxcut
from programs.sequences import eunn_copy, lru_scan, s4d_layer, urnn_copy
from programs.waves import hologram_sgd, speech_magphase

TUNED_ON = {
    build.__name__: build
    for build in (
        urnn_copy,
        eunn_copy,
        lru_scan,
        s4d_layer,
        rope_attention,
        rotate_kge,
        speech_magphase,
        hologram_sgd,
    )
}
HELD_OUT = {build.__name__: build for build in (qaoa_maxcut, phase_vocoder)}
PROGRAMS = TUNED_ON | HELD_OUT
