//! Other people's text, made safe to show.

/// `text` with control, formatting and other invisible characters written as escapes, so that it
/// cannot move a cursor or forge a line of a log.
pub fn plain_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '\'' | '"' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

#[test]
fn only_invisible_characters_are_escaped() {
    assert_eq!(plain_text("Zoë's \"模型\""), "Zoë's \"模型\"");
    assert_eq!(plain_text("a\n\x1b[2J\u{202e}\u{9b}"), r"a\n\u{1b}[2J\u{202e}\u{9b}");
}
