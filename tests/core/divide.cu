#include "../../cuda/include/divide.cuh"

extern "C" __global__ void divide_all(Index* numbers, Divisor d) {
    numbers[thread_index()] = divide(numbers[thread_index()], d);
}
