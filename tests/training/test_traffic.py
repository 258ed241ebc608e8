"""Counting bytes in a program whose every kernel is small enough to count in the head."""

from lmc.training.traffic import Collective, Program

HLO = """HloModule step

%sliced (table: f32[100,8], at: s32[]) -> f32[1,8] {
  %table = f32[100,8]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %row = f32[1,8]{1,0} dynamic-slice(%table, %at, %at), dynamic_slice_sizes={1,8}
  ROOT %twice = f32[1,8]{1,0} add(%row, %row)
}

%updated (table.1: f32[100,8], row.1: f32[1,8], at.1: s32[]) -> f32[100,8] {
  %table.1 = f32[100,8]{1,0} parameter(0)
  %row.1 = f32[1,8]{1,0} parameter(1)
  %at.1 = s32[] parameter(2)
  ROOT %put = f32[100,8]{1,0} dynamic-update-slice(%table.1, %row.1, %at.1, %at.1)
}

%body (carry: (f32[100,8], s32[])) -> (f32[100,8], s32[]) {
  %carry = (f32[100,8]{1,0}, s32[]) parameter(0)
  %rows = f32[100,8]{1,0} get-tuple-element(%carry), index=0
  %i = s32[] get-tuple-element(%carry), index=1
  %read = f32[1,8]{1,0} fusion(%rows, %i), kind=kLoop, calls=%sliced
  %write = f32[100,8]{1,0} fusion(%rows, %read, %i), kind=kLoop, calls=%updated
  ROOT %next = (f32[100,8]{1,0}, s32[]) tuple(%write, %i)
}

ENTRY %main (w: bf16[4,8], state: (f32[100,8], s32[])) -> f32[16,16] {
  %w = bf16[4,8]{1,0} parameter(0)
  %state = (f32[100,8]{1,0}, s32[]) parameter(1)
  %start = (bf16[4,8]{1,0}, bf16[16,8]{1,0}) all-gather-start(%w), dimensions={0}
  %whole = bf16[16,8]{1,0} all-gather-done(%start)
  %layers = (f32[100,8]{1,0}, s32[]) while(%state), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %overflow = (f32[100,8]{1,0}, s32[]) while(%layers), body=%body
  %product = (f32[16,16]{1,0}, s8[4096]{0}) custom-call(%whole, %whole), custom_call_target="__cublas$gemm"
  ROOT %result = f32[16,16]{1,0} get-tuple-element(%product), index=0
}
"""


def test_slices_updates_loops_workspaces_and_collectives():
    program = Program(HLO)
    launches = [(instruction.name, times, size) for instruction, times, size in program.launches()]
    assert launches == [
        ("start", 1, 64 + 256),
        ("read", 5, 32 + 4 + 32),
        ("write", 5, 32 + 4 + 32),
        ("product", 1, 1536),
    ]
    assert program.traffic().bytes_moved == 320 + 10 * 68 + 1536
    assert program.traffic().collectives == {"all-gather": Collective(1, 256)}
