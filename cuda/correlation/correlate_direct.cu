// Correlation of float32 NCHW maps over a small, dense window, with plain arithmetic.
//
// Tensor cores need three products for each of float32's, and packed maps. For such a window that takes longer than
// this. A block passes its tile of a, and that of b with a margin, through shared memory a few channels at a time. A
// thread owns four adjacent pixels, and three rows of their windows.
#include "divide.cuh"
#include "staging.cuh"

constexpr int kWindowRows = 2 * RADIUS_Y + 1, kWindowColumns = 2 * RADIUS_X + 1;
constexpr int kRows = 4, kColumns = 32, kBand = 3;  // A warp has the tile, for one band of the window's rows.
constexpr int kBands = (kWindowRows + kBand - 1) / kBand, kThreads = 32 * kBands;
constexpr int kVectors = (4 + 2 * RADIUS_X + 3) / 4;  // of a row of b, that a thread reads
constexpr int kPitch = kColumns - 4 + 4 * kVectors, kWordsOfB = (kRows + kBands * kBand - 1) * kPitch;
constexpr int kCopiesOfA = (kRows * kColumns + kThreads - 1) / kThreads;
constexpr int kCopiesOfB = (kWordsOfB + kThreads - 1) / kThreads;
constexpr int kChannelsInStage = 4, kStages = 3;

struct Images {
    int rows, columns, channels;
    Divisor across, down;
};

extern "C" __global__ void __launch_bounds__(kThreads, 4)
correlate_direct(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ out, float scale,
                 const Images images) {
    __shared__ uint4 stages[kStages][kChannelsInStage][(kCopiesOfA + kCopiesOfB) * kThreads / 4];
    unsigned image = blockIdx.x;
    const int left = divmod_in_place(image, images.across) * kColumns;
    const int top = divmod_in_place(image, images.down) * kRows;
    const int pixels = images.rows * images.columns;
    a += size_t(image) * images.channels * pixels, b += size_t(image) * images.channels * pixels;

    int copied[kCopiesOfA + kCopiesOfB];  // the pixels that this thread brings in for every channel, or -1 for zeros
#pragma unroll
    for (int i = 0; i < kCopiesOfA + kCopiesOfB; i++) {
        const bool is_b = i >= kCopiesOfA;
        const int word = (is_b ? i - kCopiesOfA : i) * kThreads + threadIdx.x;
        const unsigned y = is_b ? top - RADIUS_Y + word / kPitch : top + word / kColumns;
        const unsigned x = is_b ? left - RADIUS_X + word % kPitch : left + word % kColumns;
        const bool is_wanted = word < (is_b ? kWordsOfB : kRows * kColumns) && y < images.rows && x < images.columns;
        copied[i] = is_wanted ? int(y * images.columns + x) : -1;
    }
    const auto request = [&](int first_channel, int stage) {
#pragma unroll
        for (int c = 0; c < kChannelsInStage; c++) {
            if (first_channel + c >= images.channels) break;
            float* const to = reinterpret_cast<float*>(stages[stage][c]) + threadIdx.x;
#pragma unroll
            for (int i = 0; i < kCopiesOfA + kCopiesOfB; i++)
                request_word(to + i * kThreads, advance(i < kCopiesOfA ? a : b, 1, max(copied[i], 0)), copied[i] >= 0);
            a += pixels, b += pixels;
        }
        commit_copies();
    };

    const int lane = threadIdx.x % 32, band = threadIdx.x / 32, row = lane / 8, column = lane % 8 * 4;
    float sums[kBand][kWindowColumns][4] = {};
#pragma unroll
    for (int stage = 0; stage < kStages - 1; stage++) request(stage * kChannelsInStage, stage);
#pragma unroll 1
    for (int first = 0, stage = 0; first < images.channels; first += kChannelsInStage, stage = (stage + 1) % kStages) {
        wait_for_copies<kStages - 2>();
        __syncthreads();
        request(first + (kStages - 1) * kChannelsInStage, (stage + kStages - 1) % kStages);
#pragma unroll
        for (int c = 0; c < kChannelsInStage; c++) {
            if (first + c >= images.channels) break;
            const uint4* const tile = stages[stage][c];
            const auto own = reinterpret<Values<float, 4>>(tile[lane]);
#pragma unroll
            for (int dy = 0; dy < kBand; dy++) {
                const int start = (kCopiesOfA * kThreads + (row + band * kBand + dy) * kPitch + column) / 4;
                Values<uint4, kVectors> vectors;
#pragma unroll
                for (int v = 0; v < kVectors; v++) vectors.at[v] = tile[start + v];
                const auto others = reinterpret<Values<float, 4 * kVectors>>(vectors);
#pragma unroll
                for (int n = 0; n < 4 * kWindowColumns; n++)
                    sums[dy][n / 4][n % 4] += own.at[n % 4] * others.at[n / 4 + n % 4];
            }
        }
    }

    const int room = top + row < images.rows ? images.columns - left - column : 0;
    out += (size_t(image) * kWindowRows + band * kBand) * kWindowColumns * pixels + (top + row) * images.columns +
           left + column;
    const bool is_whole_vector = room >= 4 && pixels % 4 == 0 && misalignment(out) == 0;
#pragma unroll
    for (int n = 0; n < kBand * kWindowColumns; n++, out += pixels) {
        if (band * kBand + n / kWindowColumns >= kWindowRows) break;
        float results[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            // A shift that leaves the image gives 0, even for a feature that is not finite.
            const unsigned y = top + row + band * kBand + n / kWindowColumns - RADIUS_Y;
            const unsigned x = left + column + i + n % kWindowColumns - RADIUS_X;
            const bool is_inside = y < images.rows && x < images.columns;
            results[i] = is_inside ? scale * sums[n / kWindowColumns][n % kWindowColumns][i] : 0;
        }
        if (is_whole_vector) store_global<4>(out, round_to<float, 4>(results));
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (!is_whole_vector && i < room) out[i] = results[i];
    }
}
