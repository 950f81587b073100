from tests.backend.kernel.support import assert_keeps, assert_rewrites


def test_peel_takes_out_a_first_iteration_that_branches():
    before = """
        for i from 0 to 4 by 1:
          first = eq i, 0
          if first:
            %0: f32 1x8 = fill 0.0
            store @y[0 f32 1x8/8], %0
          %1: f32 1x8 = load @x[8*i f32 1x8/8]
          store @y[8*i+8 f32 1x8/8], %1
    """
    after = """
        %0: f32 1x8 = fill 0.0
        store @y[0 f32 1x8/8], %0
        %1: f32 1x8 = load @x[0 f32 1x8/8]
        store @y[8 f32 1x8/8], %1
        for i3 from 1 to 4 by 1:
          %2: f32 1x8 = load @x[8*i3 f32 1x8/8]
          store @y[8*i3+8 f32 1x8/8], %2
    """
    assert_rewrites("peel", before, after)


def test_peel_leaves_a_loop_whose_branch_is_in_the_middle():
    before = """
        for i from 0 to 8 by 1:
          middle = eq i, 4
          if middle:
            %0: f32 1x8 = fill 0.0
            store @y[0 f32 1x8/8], %0
    """
    after = """
        for i8 from 0 to 8 by 1:
          v9 = eq i8, 4
          if v9:
            %0: f32 1x8 = fill 0.0
            store @y[0 f32 1x8/8], %0
    """
    assert_rewrites("peel", before, after)


def test_simplify_folds_constants():
    before = """
        %a: f32 1x3 = constant {elements=1,2,3}
        %b: f32 1x3 = mul %a, 2.0
        store @y[0 f32 1x3/3], %b
    """
    after = """
        %0: f32 1x3 = constant {elements=2.0,4.0,6.0}
        store @y[0 f32 1x3/3], %0
    """
    assert_rewrites("simplify", before, after)


def test_simplify_removes_common_subexpressions_and_dead_code():
    before = """
        %x: f32 4x8 = load @x[0 f32 4x8/8]
        %a: f32 4x8 = exp %x
        %b: f32 4x8 = exp %x
        %dead: f32 4x8 = log %x
        %c: f32 4x8 = add %a, %b
        store @y[0 f32 4x8/8], %c
    """
    after = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        %1: f32 4x8 = exp %0
        %2: f32 4x8 = add %1, %1
        store @y[0 f32 4x8/8], %2
    """
    assert_rewrites("simplify", before, after)


def test_simplify_tells_zero_from_negative_zero():
    body = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        %1: f32 4x8 = mul %0, 0.0
        %2: f32 4x8 = mul %0, -0.0
        store @y[0 f32 4x8/8], %1
        store @y[32 f32 4x8/8], %2
    """
    assert_keeps("simplify", body)


def test_simplify_moves_a_slice_to_its_load():
    before = """
        %x: f32 4x16 = load @x[0 f32 4x16/16]
        %a: f32 2x8 = slice %x {row=1 column=8}
        store @y[0 f32 2x8/8], %a
    """
    after = """
        %0: f32 2x8 = load @x[24 f32 2x8/16]
        store @y[0 f32 2x8/8], %0
    """
    assert_rewrites("simplify", before, after)


def test_simplify_forwards_a_store_and_then_removes_it():
    before = """
        %x: f32 4x8 = load @x[0 f32 4x8/8]
        store @y[0 f32 4x8/8], %x
        %again: f32 4x8 = load @y[0 f32 4x8/8]
        %a: f32 4x8 = exp %again
        store @y[0 f32 4x8/8], %a
    """
    after = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        %1: f32 4x8 = exp %0
        store @y[0 f32 4x8/8], %1
    """
    assert_rewrites("simplify", before, after)


def test_simplify_moves_nothing_across_a_barrier():
    body = """
        %0: f32 4x8 = load @x[0 f32 4x8/8]
        store @y[0 f32 4x8/8], %0
        barrier
        %1: f32 4x8 = load @y[0 f32 4x8/8]
        store @y[32 f32 4x8/8], %1
    """
    assert_keeps("simplify", body)


SUM_OF_PRODUCTS = """
    for k from 0 to 4 by 1:
      %0: f32 16x16 = load @x[{step}*k f32 16x16/128]
      %1: f32 16x16 = load @w[256*k f32 16x16/16]
      %2: f32 16x16 = matmul %0, %1
      %3: f32 16x16 = load @y[0 f32 16x16/16]
      %4: f32 16x16 = add %3, %2
      store @y[0 f32 16x16/16], %4
"""


def test_accumulate_makes_one_deep_matmul_of_a_loop():
    after = """
        %0: f32 16x64 = load @x[0 f32 16x64/128]
        %1: f32 64x16 = load @w[0 f32 64x16/16]
        %2: f32 16x16 = load @y[0 f32 16x16/16]
        %3: f32 16x16 = matmul %0, %1
        %4: f32 16x16 = add %2, %3
        store @y[0 f32 16x16/16], %4
    """
    assert_rewrites("accumulate", SUM_OF_PRODUCTS.format(step=16), after)


def test_accumulate_leaves_a_loop_whose_blocks_are_not_neighbours():
    assert_keeps("accumulate", SUM_OF_PRODUCTS.format(step=32))
