//! Enums that users know by a fixed word, such as `running`.

/// Declares an enum whose variants are stored, sent and shown as the given words. Each word is written
/// once and handed to both `serde` and `strum`, so that the stored and the shown form cannot differ.
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
    }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::IntoStaticStr)]
        #[strum(const_into_str)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] #[strum(to_string = $word)] $variant,)+
        }

        impl $name {
            pub const fn as_str(self) -> &'static str {
                self.into_str()
            }

            pub fn from_word(word: &str) -> Option<Self> {
                word.parse().ok()
            }
        }
    };
}
pub(crate) use words;

#[cfg(test)]
mod tests {
    use crate::evaluation::Trigger;

    #[test]
    fn a_word_is_stored_shown_and_read_alike() {
        let word = Trigger::JobRegister;
        assert_eq!(serde_json::json!(word), "job-register");
        assert_eq!(
            format!("{word:>14}|{}", word.as_str()),
            "  job-register|job-register"
        );
        assert_eq!(Trigger::from_word("job-register"), Some(word));
        assert_eq!(Trigger::from_word("JobRegister"), None);
    }
}
