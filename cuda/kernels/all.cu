// The one module that the driver loads.

#include "argmax.cu"
#include "arrange.cu"
#include "attention.cu"
#include "delta.cu"
#include "elementwise.cu"
#include "encode.cu"
#include "experts.cu"
#include "groups.cu"
#include "indexer.cu"
#include "matmul.cu"
#include "matvec.cu"
