// One instruction set's table. CMakeLists.txt compiles this for each, under its own name.
#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "multiply.h"
#include "quantise.h"
#include "vector_product.h"

namespace ling {

extern const Kernels LING_TABLE = {OperandFor,   Prepare, Multiply,         Activate,
                                   AddScaled,    RmsNorm, Rotate,           Convolve,
                                   RunDeltaRule, Attend,  RunVectorProduct, Quantise};

}  // namespace ling
