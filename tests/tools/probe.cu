// The smallest thing that nvcc can be asked to build.
__global__ void probe(float* values) { values[threadIdx.x] *= 2; }
