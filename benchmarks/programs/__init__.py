"""Things that people do with complex tensors, each as a training step in two forms.

    program = PROGRAMS[name](polar, small)
    results = program.written()  # As in plain PyTorch, but for the `polar` that it was given.
    results = program.ported()  # As docs/porting.md advises.

`polar` is called wherever one would write torch.polar, exp(1j * x) or complex(cos, sin). A step
changes nothing, so every call gives the same results: the loss, an output, and the gradients.
"""

from programs.embeddings import rope_attention, rope_cache, rotate_kge
from programs.engineering import antenna_array, fibre_link, power_flow
from programs.imaging import crystal_refinement, mri_mapping
from programs.quantum import gate_circuit, qaoa_maxcut
from programs.sequences import eunn_copy, lru_scan, s4d_layer, urnn_copy
from programs.waves import hologram_sgd, phase_vocoder, speech_magphase

PROGRAMS = {
    build.__name__: build
    for build in (
        urnn_copy,
        eunn_copy,
        lru_scan,
        s4d_layer,
        rope_attention,
        rope_cache,
        rotate_kge,
        speech_magphase,
        phase_vocoder,
        hologram_sgd,
        qaoa_maxcut,
        gate_circuit,
        antenna_array,
        fibre_link,
        power_flow,
        mri_mapping,
        crystal_refinement,
    )
}
