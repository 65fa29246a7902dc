// Adds each pixel bilinearly at its place plus its flow, by atomics. That is a splat, and it is warping's gradient.
#include "taps.cuh"

// A thread owns its share of one pixel's channels. `lanes` is a power of two up to 32. `sums` starts at 0.
// If WEIGHTED, each term is also multiplied by its pixel's weight, and divided by the total of those where it lands.
// For warping, `terms` is dy, and the same pass gives `dflow` from `x`. Without WANTS_SUMS or WANTS_DFLOW, that
// result's pointer is null, and the compiler drops the work that only it needs.
//
// Atomics are what takes the time. In smooth flow a pixel's right taps are the next pixel's left ones, and its lower
// taps are the upper ones of the pixel below, so those are added up first. With FEW_CHANNELS, the left taps then pass
// through shared memory, so that adjacent threads add to adjacent elements.
extern "C" __global__ void __launch_bounds__(256, kBlocks)
scatter(const T* __restrict__ terms, const FlowElement* __restrict__ flow, const Accumulator* __restrict__ weights,
        const Accumulator* __restrict__ totals, Accumulator eps, Accumulator* __restrict__ sums,
        const T* __restrict__ x, FlowElement* __restrict__ dflow, const __grid_constant__ Images images) {
    const Place at(images);
    const int lanes = images.sharers(), lane = threadIdx.x % 32;
    const bool live = at.y < images.rows && at.x < images.columns;
    const Offset pixel = live ? Offset(at.y) * images.columns + at.x : 0;
    const Taps taps = taps_of(images, at, flow, pixel);
    const auto from_left = [&](auto value) { return __shfl_up_sync(~0u, value, lanes % 32); };
    const int row_before = from_left(taps.down.first), column_before = from_left(taps.across.first);
    const bool takes = live && lane >= lanes && row_before == taps.down.first && column_before + 1 == taps.across.first;
    const bool gives = __shfl_down_sync(~0u, int(takes), lanes % 32) && lane + lanes < 32;

    constexpr int kStaged = FEW_CHANNELS > 1 ? FEW_CHANNELS : 1;
    __shared__ Accumulator staged[2][256 * kStaged];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;

    // Whether each of two lower taps goes on to the thread below. A right one does only if both threads kept theirs.
    // Its barriers do not pay for one channel, or where a pixel's channels already fill whole sectors.
    const bool hands_down = WANTS_SUMS && (PLANAR || FEW_CHANNELS) && images.channels > 1;
    __shared__ int4 landings[256];
    __shared__ Accumulator handed_down[2][2][256];
    bool takes_from_above[2] = {}, is_given[4] = {false, gives, false, gives};
    if (hands_down) {
        landings[thread] = {taps.across.first, taps.down.first, live, gives};
        __syncthreads();
        const auto joins = [&](int above, int side) {
            if (above < 0 || above + 32 >= 256) return false;
            const int4 a = landings[above], b = landings[above + 32];
            return a.x == b.x && a.y + 1 == b.y && a.z && b.z && !(side && (a.w || b.w));
        };
#pragma unroll
        for (int side = 0; side < 2; side++)
            takes_from_above[side] = joins(thread - 32, side), is_given[2 + side] |= joins(thread, side);
    }

    Accumulator shares[4];
#pragma unroll
    for (int n = 0; n < 4; n++) {
        shares[n] = taps.weight(n);
        if (const long long first = at.image * images.pixels(); WEIGHTED && taps.inside(n))
            shares[n] = shares[n] * weights[first + pixel] / denominator(totals[first + taps.pixel(n)], eps);
    }

    Share du = 0, dv = 0;
    long long channel = at.start(images) + at.lane * images.channel_stride();
    const Offset step = lanes * images.channel_stride();
    const auto term_of = [&](int first, long long start) {
        return load_input<1>(terms + start + pixel * images.pixel_stride(), live && first + at.lane < images.channels);
    };
    // The terms are loaded kBatch channels ahead, or each would wait for memory after the atomics before it.
    Bits<T, 1> ahead[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; b++) ahead[b] = term_of(b * lanes, channel + b * (long long)step);
#pragma unroll kBatch
    for (int first = 0, turn = 0; first < images.channels; first += lanes, channel += step, turn ^= 1) {
        const bool wanted = live && first + at.lane < images.channels;
        Accumulator term, values[4], parts[4];
        widen<T, 1>(ahead[0], &term);
#pragma unroll
        for (int b = 1; b < kBatch; b++) ahead[b - 1] = ahead[b];
        ahead[kBatch - 1] = term_of(first + kBatch * lanes, channel + kBatch * (long long)step);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            widen<T, 1>(load_input<1>(x + channel + taps.offset(n), WANTS_DFLOW && wanted && taps.inside(n)),
                        values + n);
            parts[n] = shares[n] * term;
        }
        const auto rise = [&](int from, int to) { return Share(values[to]) - Share(values[from]); };
        du += term * ((1 - taps.down.share) * rise(0, 1) + taps.down.share * rise(2, 3));
        dv += term * ((1 - taps.across.share) * rise(0, 2) + taps.across.share * rise(1, 3));
#pragma unroll
        for (int n = 0; WANTS_SUMS && n < 4; n += 2)
            if (const Accumulator given = from_left(parts[n + 1]); takes) parts[n] += given;
        if (hands_down) {
            handed_down[turn][0][thread] = parts[2], handed_down[turn][1][thread] = parts[3];
            __syncthreads();
#pragma unroll
            for (int side = 0; side < 2; side++)
                if (takes_from_above[side]) parts[side] += handed_down[turn][side][thread - 32];
        }
#pragma unroll
        for (int n = 0; WANTS_SUMS && n < 4; n++) {
            if (kStaged > 1 && n % 2 == 0) staged[n / 2][thread * kStaged + first] = parts[n];
            else if (wanted && taps.inside(n) && !is_given[n])
                atomicAdd(sums + channel + taps.offset(n), parts[n]);
        }
    }
    if (WANTS_SUMS && kStaged > 1) {
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 2 * kStaged; n++) {
            const int row = n / kStaged, element = n % kStaged * 32 + lane;
            const Offset own = live && taps.inside(2 * row) && !is_given[2 * row] ? taps.offset(2 * row) : -1;
            if (const Offset offset = __shfl_sync(~0u, own, element / kStaged); offset >= 0)
                atomicAdd(sums + at.start(images) + offset + element % kStaged,
                          staged[row][(thread - lane) * kStaged + element]);
        }
    }

#if WANTS_DFLOW
    for (int flip = lanes / 2; flip; flip /= 2) du += from_lane(du, flip), dv += from_lane(dv, flip);
    if (!live || at.lane) return;
    dflow[at.flow(images, pixel, 0)] = FlowElement(taps.across.moves ? du : 0);
    dflow[at.flow(images, pixel, 1)] = FlowElement(taps.down.moves ? dv : 0);
#endif
}

// In these two, a thread owns WIDTH adjacent elements, or the fewer that are left at the end.
extern "C" __global__ void clear_sums(Accumulator* __restrict__ sums, Index count) {
    const Index first = thread_index() * WIDTH;
    if (first + WIDTH <= count) store<WIDTH>(sums + first, {});
    else for (Index i = first; i < count; i++) sums[i] = 0;
}

extern "C" __global__ void round_sums(const Accumulator* __restrict__ sums, T* __restrict__ out, Index count) {
    const Index first = thread_index() * WIDTH;
    if (first + WIDTH <= count) {
        Accumulator values[WIDTH];
        widen<Accumulator, WIDTH>(load<WIDTH>(sums + first), values);
        store<WIDTH>(out + first, round_to<T, WIDTH>(values));
    } else {
        for (Index i = first; i < count; i++) out[i] = T(sums[i]);
    }
}
