# mypy: allow-untyped-decorators
"""These Triton kernels advance the GDN layers' states from a step's first token to its last accepted one.

Each kernel covers all layers, and finds a layer's tensors by a row of `offsets`. `TAPS` is the conv kernel's size.
After a step, a request's conv state holds the last `TAPS - 2` inputs before the step, and then all of the step's. So
token `t` was convolved from row `t - 1` on, and the conv state after that token starts at row `t`.

With prefix caching, a state belongs in the block of its last token. vLLM ran the step in the block of the draft's
last token, and the accepted ones may end before that block, or complete the one before it.
"""

from vllm.triton_utils import tl, triton

# These are the columns of `offsets`. An offset counts elements from the first layer's tensor.
CONV, STATE, WEIGHT, A_LOG, DT_BIAS, GATES, TABLE, TABLE_STRIDE, COLUMNS = map(tl.constexpr, range(9))


@triton.jit
def _accepted(
    row: tl.tensor, requests: tl.tensor, sampled: tl.tensor, computed: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the position of the step's first token, and how many of the step's tokens were accepted."""
    count = tl.maximum(tl.load(sampled + row), 1)
    return tl.load(computed + tl.load(requests + row)) - count, count


@triton.jit
def _slot(offsets: tl.tensor, tables: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(tables + tl.load(offsets + TABLE) + row * tl.load(offsets + TABLE_STRIDE) + column).to(tl.int64)


@triton.jit
def _convolved(
    inputs: tl.tensor, weights: tl.tensor, mask: tl.tensor, ROW_STRIDE: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    """Returns one token's convolution after SiLU, rounded as vLLM's kernel rounds it."""
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        total += tl.load(inputs + tap * ROW_STRIDE, mask, 0.0) * tl.load(weights + tap, mask, 0.0)
    return (total / (1 + tl.exp(-total))).to(inputs.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["first_row", "block_size"])
def advance_states(
    offsets: tl.tensor,
    convs: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    a_logs: tl.tensor,
    dt_biases: tl.tensor,
    gates: tl.tensor,
    tables: tl.tensor,
    requests: tl.tensor,
    sampled: tl.tensor,
    computed: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    first_row: tl.tensor,
    block_size: tl.tensor,
    CONV_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    STATE_ALIGNMENT: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BETA_SCALE: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_V: tl.constexpr,
) -> None:
    """Applies the gated delta rule to a tile of one head's state. The grid is (tiles of all heads, layers, rows)."""
    head, tile, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, first_row + tl.program_id(2)
    first, count = _accepted(row, requests, sampled, computed)
    source = (tl.load(seq_lens + row) - 1) // block_size
    if count == 1 and first // block_size == source:
        return
    offsets += tl.program_id(1) * COLUMNS
    slot = _slot(offsets, tables, row, source)
    ks, vs = tl.arange(0, TILE_K), tile * TILE_V + tl.arange(0, TILE_V)
    key_channels = (KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + ks
    value_channels = 2 * KEY_HEADS * K + head * V + vs
    convs += tl.load(offsets + CONV) + slot * CONV_STRIDE
    weights += tl.load(offsets + WEIGHT)
    gates += tl.load(offsets + GATES) + tl.load(query_starts + row) * 2 * HEADS + head
    rate = tl.exp(tl.load(a_logs + tl.load(offsets + A_LOG) + head).to(tl.float32))
    dt_bias = tl.load(dt_biases + tl.load(offsets + DT_BIAS) + head).to(tl.float32)
    states += tl.multiple_of(tl.load(offsets + STATE), STATE_ALIGNMENT)  # This hint halves the registers.
    cells = states + (head * V + vs[:, None]) * K + ks[None, :]
    mask = (vs < V)[:, None] & (ks < K)[None, :]
    state = tl.load(cells + slot * STATE_STRIDE, mask, 0.0).to(tl.float32)
    for token in range(count):
        if token > 0:
            window = convs + (token - 1) * ROW_STRIDE
            key = _convolved(
                window + key_channels * CHANNEL_STRIDE, weights + key_channels * TAPS, ks < K, ROW_STRIDE, TAPS
            )
            value = _convolved(
                window + value_channels * CHANNEL_STRIDE, weights + value_channels * TAPS, vs < V, ROW_STRIDE, TAPS
            )
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            dt = tl.load(gates + token * 2 * HEADS).to(tl.float32) + dt_bias
            beta = BETA_SCALE * tl.sigmoid(tl.load(gates + token * 2 * HEADS + HEADS).to(tl.float32))
            state *= tl.exp(-rate * tl.where(dt <= 20, tl.log(1 + tl.exp(dt)), dt))
            state += (beta * (value - tl.sum(state * key[None, :], 1)))[:, None] * key[None, :]
        if token == count - 1 or (first + token + 1) % block_size == 0:
            target = _slot(offsets, tables, row, (first + token) // block_size)
            tl.store(cells + target * STATE_STRIDE, state.to(states.dtype.element_ty), mask)


@triton.jit
def _copy_rows(
    source: tl.tensor, target: tl.tensor, mask: tl.tensor, ROW_STRIDE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Copies rows in rising order, so `source` may overlap the end of `target`."""
    for row in tl.static_range(ROWS):
        inputs = tl.load(source + row * ROW_STRIDE, mask)
        tl.debug_barrier()
        tl.store(target + row * ROW_STRIDE, inputs, mask)


@triton.jit(do_not_specialize=["first_row", "block_size"])
def shift_convs(
    offsets: tl.tensor,
    convs: tl.tensor,
    tables: tl.tensor,
    running_columns: tl.tensor,
    requests: tl.tensor,
    sampled: tl.tensor,
    computed: tl.tensor,
    seq_lens: tl.tensor,
    first_row: tl.tensor,
    block_size: tl.tensor,
    CONV_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Moves the last accepted inputs to the conv state's front. The grid is (tiles of channels, layers, rows)."""
    row = first_row + tl.program_id(2)
    first, count = _accepted(row, requests, sampled, computed)
    source, last = (tl.load(seq_lens + row) - 1) // block_size, (first + count - 1) // block_size
    if count == 1 and last == source:
        return
    offsets += tl.program_id(1) * COLUMNS
    channels = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cells, mask = convs + tl.load(offsets + CONV) + channels * CHANNEL_STRIDE, channels < CHANNELS
    inputs = cells + _slot(offsets, tables, row, source) * CONV_STRIDE
    if first // block_size < last:
        completed = cells + _slot(offsets, tables, row, last - 1) * CONV_STRIDE
        _copy_rows(inputs + (last * block_size - 1 - first) * ROW_STRIDE, completed, mask, ROW_STRIDE, TAPS - 1)
    running = cells + _slot(offsets, tables, row, last) * CONV_STRIDE
    _copy_rows(inputs + (count - 1) * ROW_STRIDE, running, mask, ROW_STRIDE, TAPS - 1)
    if tl.program_id(0) == 0 and tl.program_id(1) == 0:
        tl.store(running_columns + tl.load(requests + row), last)
