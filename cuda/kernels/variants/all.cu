// The module of kernels that run only if they are asked for. The driver compiles it only then.

#include "float_mma.cu"
#include "pipeline.cu"
#include "plain_attention.cu"
#include "plain_products.cu"
#include "plain_recurrence.cu"
#include "split_k.cu"
