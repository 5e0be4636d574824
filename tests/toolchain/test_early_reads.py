from tests.toolchain import early_reads

PRODUCT = "HGMMA.64x64x16.F32 R24, gdesc[UR28], R24, gsb0 ;"
WAIT, WAIT_FOR_EARLIER = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{count} ;" for count in (0, 1))


def test_only_a_use_before_the_last_wait_is_found():
    lines = [PRODUCT, "MOV R4, R56 ;", WAIT_FOR_EARLIER, "MOV R5, R55 ;", WAIT, "MOV R6, R24 ;"]
    assert early_reads.in_listing("\n".join(lines)) == ["MOV R5, R55 ;"]
