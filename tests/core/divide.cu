#include "divide.cuh"

extern "C" __global__ void divide_all(NUMBER* numbers, Divisor d) {
    numbers[threadIdx.x] = divide(numbers[threadIdx.x], d);
}
