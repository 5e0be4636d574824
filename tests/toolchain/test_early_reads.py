from tests.toolchain import early_reads

PRODUCT = "HGMMA.64x64x16.F32 R24, gdesc[UR28], R24, gsb0 ;"
WAIT, WAIT_FOR_EARLIER = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{count} ;" for count in (0, 1))


def test_only_a_use_before_the_last_wait_is_found():
    lines = [PRODUCT, "MOV R4, R56 ;", WAIT_FOR_EARLIER, "MOV R5, R55 ;", WAIT, "MOV R6, R24 ;"]
    assert early_reads.in_listing("\n".join(lines)) == ["MOV R5, R55 ;"]


def test_a_product_is_followed_round_a_loop():
    later = PRODUCT.replace("R24", "R56")
    lines = [".L_1:", "MOV R4, R24 ;", "MOV R5, R56 ;", WAIT, "@P0 BRA `(.L_2) ;", PRODUCT, later]
    lines += [WAIT_FOR_EARLIER, "BRA `(.L_1) ;", ".L_2:", "MOV R6, R56 ;"]
    assert early_reads.in_listing("\n".join(lines)) == ["MOV R5, R56 ;"]
